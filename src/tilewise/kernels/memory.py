"""Raw memory access for kernels that move bytes, so that one compiled loop serves every dtype and layout.

An address does not keep its array alive. Whoever passes one to a kernel holds the array until the kernel returns.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tilewise.kernels.jit import kernel

_LINE = 64
_LANES = 4


@intrinsic
def copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    """`memcpy` between addresses. A constant `count` compiles to plain moves."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask for the cache line at `address`. It never faults, wherever that is."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(types.int64), build


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to an aligned address, without first loading what is there."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        line = builder.load(builder.inttoptr(args[1], pointer), align=1)
        store = builder.store(line, builder.inttoptr(args[0], pointer), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.intp, types.intp), generate


@intrinsic
def _fence(_: Any) -> Any:
    """Make streamed stores, which are not ordered, visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@kernel
def stream_bytes(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between two contiguous uint8 vectors of one length that do not overlap, past the cache."""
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


def flat_view(array: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """All the memory that an array with rising strides spans, and its strides in cells."""
    strides = [stride // array.itemsize for stride in array.strides]
    span = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, strides, strict=True))
    return np.lib.stride_tricks.as_strided(array, (span,), (array.itemsize,)), strides
