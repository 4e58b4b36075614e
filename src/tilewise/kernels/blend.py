"""Joining windows on a canvas."""

from functools import cache
from typing import Any

import numpy as np

from tilewise.kernels.jit import kernel

ADD, MAX, COPY, NEAREST = range(4)


@cache
def painter(operation: int) -> Any:
    """The kernel that puts windows on a canvas by adding with weights, keeping the greater, or copying.

    NEAREST copies where a window's key is the least so far: its rank plus the sum of its tapers.
    """

    @kernel
    def paint(
        canvas: np.ndarray,
        values: np.ndarray,
        places: np.ndarray,
        slabs: np.ndarray,
        layout: np.ndarray,
        tapers: np.ndarray,
        totals: np.ndarray,
        keys: np.ndarray,
        ranks: np.ndarray,
        weights: np.ndarray,
        line: np.ndarray,
        counts: np.ndarray,
        at: np.ndarray,
    ) -> None:
        """`canvas`, `values` and `keys` are flat.

        `places[window, axis]` is the origin, and the start and stop of the cells to paint. `layout[axis]` is the
        first and last-plus-one cell on the canvas; the strides of canvas, values and keys; and where cell 0 is in
        `totals`, if the taper is to be divided by them (else the least int64). Axes after the last one given are
        whole, and its stride covers them. A last row of `layout` holds the stride between windows.
        `slabs[slab, axis]` is a start and a stop: all windows are painted within one slab, and then the next.
        """
        last = len(layout) - 2
        repeat = layout[last, 2]

        for turn in range(len(slabs) * len(places)):
            slab, window = turn // len(places), turn % len(places)
            target, source, key, axis = 0, window * layout[last + 1, 0], 0, 0
            for a in range(last + 1):
                origin = places[window, a, 0]
                start = max(places[window, a, 1], layout[a, 0], slabs[slab, a, 0])
                stop = min(places[window, a, 2], layout[a, 1], slabs[slab, a, 1])
                counts[a] = stop - start
                if stop <= start:
                    axis = -1
                    break
                target += (start - layout[a, 0]) * layout[a, 2]
                source += (start - origin) * layout[a, 3]
                key += (start - layout[a, 0]) * layout[a, 4]
                if operation in (ADD, NEAREST):
                    for i in range(stop - start):
                        weights[a, i] = tapers[a, start - origin + i]
                    if layout[a, 5] > -(2**63):
                        for i in range(stop - start):
                            weights[a, i] /= totals[layout[a, 5] + start + i]
            if operation == ADD and axis == 0:
                for i in range(counts[last]):
                    for j in range(repeat):
                        line[i * repeat + j] = weights[last, i]
            n = np.uint64(counts[last] * repeat)
            while axis >= 0:
                # Unsigned indices need no test for negative ones, which would stop vectorisation.
                into, row = np.uint64(target), np.uint64(source)
                if operation == ADD:
                    weight = tapers.dtype.type(1)
                    for a in range(last):
                        weight *= weights[a, at[a]]
                    for i in range(n):
                        canvas[into + i] += weight * line[i] * values[row + i]
                elif operation == MAX:
                    for i in range(n):
                        new, old = values[row + i], canvas[into + i]
                        canvas[into + i] = new if new.real > old.real or new != new else old
                elif operation == COPY:
                    for i in range(n):
                        canvas[into + i] = values[row + i]
                else:
                    distance = 0.0
                    for a in range(last):
                        distance += weights[a, at[a]]
                    for i in range(counts[last]):
                        own = distance + weights[last, i] + ranks[window]
                        if own <= keys[key + i]:
                            keys[key + i] = own
                            for j in range(i * repeat, (i + 1) * repeat):
                                canvas[target + j] = values[source + j]
                axis = last - 1
                while axis >= 0:
                    at[axis] += 1
                    back = 1 if at[axis] < counts[axis] else 1 - counts[axis]
                    target += back * layout[axis, 2]
                    source += back * layout[axis, 3]
                    key += back * layout[axis, 4]
                    if back == 1:
                        break
                    at[axis] = 0
                    axis -= 1

    return paint


def taper_totals(taper: np.ndarray, origins: np.ndarray, length: int) -> np.ndarray:
    """The sum of the tapers of windows at the rising `origins`, in their order, on cells 0 to `length`."""
    totals = np.zeros(length + 2 * len(taper))
    if len(origins) < len(taper):
        for origin in origins.tolist():
            totals[len(taper) + origin :][: len(taper)] += taper
    else:
        for offset in reversed(range(len(taper))):
            totals[len(taper) + origins + offset] += taper[offset]
    return totals[len(taper) : len(taper) + length]


def scratch_for(layout: np.ndarray, tapers: np.ndarray) -> tuple[np.ndarray, ...]:
    """The last arguments of `paint`. A kernel that made them itself would take much longer to compile."""
    line = np.empty(tapers.shape[1] * layout[-2, 2], tapers.dtype)
    return (
        np.empty_like(tapers),
        line,
        np.empty(len(layout) - 1, np.int64),
        np.zeros(len(layout) - 1, np.int64),
    )


@kernel
def argmax(
    scores: np.ndarray,
    firsts: np.ndarray,
    count: int,
    stride: int,
    best: np.ndarray,
    leaders: np.ndarray,
    classes: np.ndarray,
    spoiled: np.ndarray,
) -> None:
    """Over `count` rows of the flat `scores`, `stride` apart, for each of `firsts`. A tie goes to the first.

    `spoiled` marks cells where a score is NaN. `best` and `leaders` (int32) are room for a part of a row.
    """
    for outer in range(len(firsts)):
        for start in range(0, classes.shape[1], len(best)):
            n = np.uint64(min(len(best), classes.shape[1] - start))
            # Each loop is one choice between two loaded values, which compiles to vector instructions.
            for k in range(count):
                row, number = np.uint64(firsts[outer] + k * stride + start), np.int32(k)
                for i in range(n):
                    new, old, leader = scores[row + i], best[i], leaders[i]
                    wins = (new > old) | (number == 0)
                    leaders[i] = number if wins else leader
                    best[i] = new if wins | (new != new) else old
            for i in range(n):
                at = np.uint64(start) + i
                classes[outer, at], spoiled[outer, at] = leaders[i], best[i] != best[i]
