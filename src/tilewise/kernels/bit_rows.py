"""Connecting the runs of a mask, 64 cells at a time (see `runs.py`). A word's lowest bit is its first cell."""

import numpy as np
from numba.extending import intrinsic

from tilewise.kernels.jit import kernel
from tilewise.kernels.runs import unite


@intrinsic
def _count_bits(_, word):  # type: ignore[no-untyped-def]
    return word(word), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


def as_bits(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells; where runs start; and the cells with one more after each run. Each has a last row of zeros."""
    packed = np.zeros((len(cells) + 1, (cells.shape[1] + 63) // 64 * 8), np.uint8)
    packed[:-1, : (cells.shape[1] + 7) // 8] = np.packbits(cells, axis=1, bitorder="little")
    bits = packed.view("<u8")
    after = bits << 1
    after[:, 1:] |= bits[:, :-1] >> 63
    return bits, bits & ~after, bits | after


@kernel
def connect_bits(
    starts: np.ndarray,
    reached: np.ndarray,
    rows: np.ndarray,
    others: np.ndarray,
    detours: np.ndarray,
    both: bool,
    parents: np.ndarray,
) -> None:
    """Unite the runs of each row `r` with those of row `others[r]`.

    Two touch where one starts on a cell `reached` by the other. Contacts are passed over where either of the rows
    `detours[:, r]`, or `both`, join the same runs anyway.
    """
    one = np.uint64(1)
    for r in range(len(others)):
        other, first, second = np.uint64(others[r]), np.uint64(detours[0, r]), np.uint64(detours[1, r])
        own_run, its_run = np.uint64(rows[r]) - one, np.uint64(rows[other]) - one
        for word in range(np.uint64(starts.shape[1])):
            own, its = starts[r, word], starts[other, word]
            a, b = reached[first, word], reached[second, word]
            contacts = (own & reached[other, word] | its & reached[r, word]) & ~(a & b if both else a | b)
            while contacts:
                so_far = contacts ^ (contacts - one)
                i, j = own_run + _count_bits(own & so_far), its_run + _count_bits(its & so_far)
                if parents[i] != parents[j]:
                    unite(parents, np.uint32(i), np.uint32(j))
                contacts &= ~so_far
            own_run, its_run = own_run + _count_bits(own), its_run + _count_bits(its)
