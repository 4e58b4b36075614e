"""A copy for destinations that are too large to stay in the processor's cache."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tilewise.kernels.jit import kernel

_LINE = 64
_LANES = 4


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to an aligned address, without first loading what is there."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        line = builder.load(builder.inttoptr(args[1], pointer), align=1)
        store = builder.store(line, builder.inttoptr(args[0], pointer), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(numba.intp, numba.intp), generate


@intrinsic
def _fence(_: Any) -> Any:
    """Make streamed stores, which are not ordered, visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


@kernel
def stream_bytes(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between two contiguous uint8 vectors of one length that do not overlap."""
    to, start = np.intp(target.ctypes.data), np.intp(source.ctypes.data)
    head: Any = min(-to % _LINE, len(source))
    # Several lanes side by side keep more of the hardware's prefetchers busy than one does.
    lane = (len(source) - head) // (_LINE * _LANES) * _LINE
    for offset in range(head, head + lane, _LINE):
        for k in range(_LANES):
            _stream_line(to + offset + k * lane, start + offset + k * lane)
    _fence()
    for i in range(head):
        target[i] = source[i]
    for i in range(head + _LANES * lane, len(source)):
        target[i] = source[i]
