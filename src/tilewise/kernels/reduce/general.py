"""Kernels for blocks of any size: one block at a time.

Signed integers come as unsigned ones with a `flip` of their top bit, which keeps their order and the
parity of their means, so that one compiled kernel serves both.
"""

from functools import cache
from typing import Any

import numpy as np

from tilewise.kernels.jit import kernel

_ONE, _HALF, _LOW = np.uint64(1), np.uint64(32), np.uint64(2**32 - 1)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scratch_bytes(method: str, cells: int) -> int:
    """The most that a kernel allocates for blocks of `cells` cells, its table of offsets included."""
    return cells * {"median": 16, "mode": 56}.get(method, 8)


@kernel
def _rounded_mean(high: Any, low: Any, count: Any) -> Any:
    """(high · 2³² + low) / count, half to even."""
    rest = ((high % count) << _HALF) + (low & _LOW)
    carry = low >> _HALF
    rest += (carry % count) << _HALF
    floor = ((high // count + carry // count) << _HALF) + rest // count
    return floor + np.uint64((rest % count << _ONE) + (floor & _ONE) > count)


@kernel
def _middle_pair(values: np.ndarray, count: int) -> tuple[Any, Any]:
    """Quickselect, with pivots from a fixed random sequence so that no ordering of the data is slow."""
    middle, first, last, state = count // 2, 0, count - 1, _GOLDEN
    while first < last:
        state = state * _GOLDEN + _ONE
        pivot = values[first + np.intp((state >> _HALF) * np.uint64(last - first + 1) >> _HALF)]
        below = first
        for i in range(first, last + 1):
            value = values[i]
            values[i], values[below] = values[below], value
            below += value < pivot
        if middle < below:
            last = below - 1
            continue
        for i in range(below, last + 1):
            value = values[i]
            values[i], values[below] = values[below], value
            below += value == pivot
        first = below if middle >= below else last
    low = high = values[middle]
    if count % 2 == 0:
        low = values[0]
        for i in range(1, middle):
            low = max(low, values[i])
    return low, high


@kernel
def _commonest(values: np.ndarray, bits: np.ndarray, count: int, table: np.ndarray) -> Any:
    """Count runs of equal values in a hash `table` of (first index, count), which is left empty."""
    best, most, start, size = values[0], 0, 0, np.uint64(len(table))
    while start < count:
        value, stop = values[start], start + 1
        while stop < count and values[stop] == value:
            stop += 1
        if stop - start == count:
            return value
        slot: Any = np.intp((bits[start] * _GOLDEN >> _HALF) * size >> _HALF)
        while table[slot, 1] and values[table[slot, 0]] != value:
            slot = slot + 1 if slot + 1 < len(table) else 0
        table[slot, 0] = start
        table[slot, 1] += stop - start
        if table[slot, 1] > most or (table[slot, 1] == most and value < best):
            best, most = value, table[slot, 1]
        start = stop
    for slot in range(len(table)):
        table[slot, 1] = 0
    return best


@cache
def general_kernel(method: str, floating: bool) -> Any:
    """A kernel over flat views, with strides in cells.

    Its arguments are the source and target; a table with the count, source stride and target stride of
    each axis; the offsets of a block's rows, and their length and stride; whether to ignore a value; that
    value, which is also for blocks with nothing left; and `flip`.
    """
    # Numba drops the branches that these constants rule out before it infers types.
    summing, median, mode = method == "mean", method == "median", method == "mode"
    least, greatest, keeping = method == "min", method == "max", method in ("median", "mode")
    wide = np.float64 if floating else np.uint64

    def reduce_blocks(
        source: np.ndarray,
        target: np.ndarray,
        axes: np.ndarray,
        offsets: np.ndarray,
        run: int,
        step: int,
        ignoring: bool,
        ignore: Any,
        flip: Any,
    ) -> None:
        values = np.empty(len(offsets) * run if keeping else 0, wide)
        if mode:
            bits, table = values.view(np.uint64), np.zeros((2 * len(values), 2), np.intp)
        position = np.zeros(len(axes), np.intp)
        axis = origin = place = 0
        while axis >= 0:
            count, result, high = 0, wide(0), wide(0)
            for offset in offsets:
                for i in range(run):
                    cell = source[np.uintp(origin + offset + i * step)]
                    if cell != cell or (ignoring and cell == ignore):
                        continue
                    value: Any = wide(cell) + 0.0 if floating else wide(cell) ^ flip
                    if keeping:
                        values[np.uintp(count)] = value
                    elif summing:
                        if floating:
                            result += value
                        else:
                            result += value & _LOW
                            high += value >> _HALF
                    elif count == 0 or (least and value < result) or (greatest and value > result):
                        result = value
                    count += 1
            if count == 0:
                target[place] = ignore
            else:
                if summing:
                    result = result / count if floating else _rounded_mean(high, result, np.uint64(count))
                if mode:
                    result = _commonest(values, bits, count, table)
                if median:
                    low, high = _middle_pair(values, count)
                    if floating:
                        result = (low + high) / 2 if abs(low + high) < np.inf else low / 2 + high / 2
                    else:
                        result = (low & high) + ((low ^ high) >> _ONE)
                        result += (low ^ high) & result & _ONE
                target[place] = result if floating else result ^ flip
                if floating:
                    target[place] += 0.0  # A tiny negative result may have been rounded to -0.0.
            # `tuned.py` has this loop too. As a shared function, even an inlined one, it costs a third more time.
            axis = len(axes) - 1
            while axis >= 0:
                position[axis] += 1
                origin += axes[axis, 1]
                place += axes[axis, 2]
                if position[axis] < axes[axis, 0]:
                    break
                origin -= position[axis] * axes[axis, 1]
                place -= position[axis] * axes[axis, 2]
                position[axis] = 0
                axis -= 1

    return kernel(reduce_blocks)
