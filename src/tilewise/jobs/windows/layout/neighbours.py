"""The pairs of windows that see some of the same cells."""

import itertools

import numpy as np

from tilewise.geometry.index import BoxIndex
from tilewise.jobs.windows.layout.placement import Placement


def neighbouring(placement: Placement, numbers: np.ndarray, corners: bool) -> np.ndarray:
    """`(pairs, 2)` places in the rising `numbers`: enough pairs to link all windows that meet, and some that do not.

    On a full grid they are next to each other along one axis, or with `corners` along several.
    """
    origins, spans = placement.origins(numbers), np.array(placement.spans)
    if placement.scattered is not None:
        index = BoxIndex(origins, origins + spans)
        near = (index.touching(origin - 1, origin + spans + 1) for origin in origins)
        return np.array([(a, b) for a, some in enumerate(near) for b in some[some > a]], np.int64).reshape(
            -1, 2
        )
    axes, counts = placement.grid.axes, placement.grid.counts
    on_grid = numbers if placement.kept is None else placement.kept[numbers]
    places, pairs = np.array(np.unravel_index(on_grid, counts)).T, [np.empty((0, 2), np.int64)]
    # Where a window may be missing, its neighbours on both sides must be linked.
    reach = [
        0 if n == 1 else 1 if placement.full else -(-n // axis.stride)
        for n, axis in zip(spans, axes, strict=True)
    ]
    for step in itertools.product(*(range(-n, n + 1) for n in reach)):
        if step > (0,) * len(step) and (corners or not placement.full or np.count_nonzero(step) == 1):
            own = np.flatnonzero(((places + step >= 0) & (places + step < counts)).all(axis=1))
            wanted = np.ravel_multi_index((places[own] + step).T, counts)
            other = np.searchsorted(on_grid, wanted).clip(max=len(on_grid) - 1)
            pairs.append(np.column_stack([own, other])[on_grid[other] == wanted])
    return np.concatenate(pairs)
