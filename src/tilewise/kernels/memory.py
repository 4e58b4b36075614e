"""Raw memory access for kernels that move bytes, so that one compiled loop serves every dtype and layout.

An address does not keep its array alive. Whoever passes one to a kernel holds the array until the kernel returns.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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
