"""Where a set of windows lies, and how it is labelled: everything about it but the cells."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.fingerprint import digest
from tilewise.coords.frame import Frame
from tilewise.coords.windowed import WINDOW, frame_of_window, frame_of_windows
from tilewise.geometry.boxes import Box
from tilewise.geometry.cover import Boxes, Owners, fitting
from tilewise.geometry.grid import Grid, WindowAxis

_ONE = Fraction(1)


def scaled(cells: np.ndarray, rates: Sequence[Fraction]) -> np.ndarray:
    """Places or lengths along the windowed dimensions, in a nested member's cells."""
    return cells * [rate.numerator for rate in rates] // [rate.denominator for rate in rates]


@dataclass(frozen=True, eq=False)
class Placement:
    """`dims`, `halo` and `pad` have an entry for each axis of `grid`."""

    frame: Frame
    dims: tuple[Hashable, ...]
    grid: Grid
    halo: tuple[int, ...]
    pad: tuple[Any, ...]
    #: Each variable's dimensions and attributes.
    variables: dict[Hashable, tuple[tuple[Hashable, ...], dict[Any, Any]]]
    #: The grid's windows that `where` kept, in order.
    kept: np.ndarray | None = None
    #: The origins of windows placed by `at`. The grid then gives only sizes.
    scattered: np.ndarray | None = None
    #: The members that lie on a finer or coarser grid, each with its own frame.
    nested: dict[Hashable, Frame] = field(default_factory=dict)
    #: Its number among several scenes.
    scene: int = 0

    def __len__(self) -> int:
        chosen = self.kept if self.scattered is None else self.scattered
        return len(self.grid) if chosen is None else len(chosen)

    @property
    def full(self) -> bool:
        """Whether the windows are the whole grid."""
        return self.kept is None and self.scattered is None

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.grid.axes)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple(size + 2 * halo for size, halo in zip(self.size, self.halo, strict=True))

    @property
    def used_pad(self) -> tuple[Any, ...] | None:
        """`pad`, or None if no window can reach past the array."""
        pads = any(self.halo) or self.scattered is not None or self.grid.axes[0].edge == "pad"
        return self.pad if pads else None

    def origins(self, index: np.ndarray) -> np.ndarray:
        if self.scattered is not None:
            return self.scattered.take(index, axis=0)
        return self.grid.origins(index if self.kept is None else self.kept[index])

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.grid.axes)

    def rates(self, name: Hashable) -> tuple[Fraction, ...]:
        """A member's cells for each of the reference's, along each windowed dimension."""
        sizes = self.nested[name].sizes if name in self.nested else {}
        return tuple(
            Fraction(sizes[dim], n) if dim in sizes else _ONE
            for dim, n in zip(self.dims, self.lengths, strict=True)
        )

    @property
    def quantum(self) -> np.ndarray:
        """Origins are multiples of this, so that they lie between the cells of the coarsest member."""
        denominators = [[rate.denominator for rate in self.rates(name)] for name in self.nested]
        return np.lcm.reduce([[1] * len(self.dims), *denominators])

    def chosen(self, index: np.ndarray) -> "Placement":
        """Only these windows. On a grid, their numbers must rise."""
        if self.scattered is not None:
            return replace(self, scattered=self.scattered[index])
        return (
            self
            if len(index) == len(self)
            else replace(self, kept=index if self.kept is None else self.kept[index])
        )

    def cores(self, origins: np.ndarray) -> Boxes:
        """Of windows at `origins`, without what lies outside the array."""
        return np.maximum(origins, 0), np.minimum(origins + self.size, self.lengths)

    def ground(self, size: np.ndarray) -> Boxes:
        """Disjoint boxes of the origins at which `size` cells lie inside the windows' cores."""
        axes = self.grid.axes
        if self.full and len(self) and all(axis.stride <= axis.size or axis.count == 1 for axis in axes):
            ends = np.array([[min(axis.last + axis.size, axis.length) for axis in axes]])
            return fitting(np.zeros_like(ends), ends, size)
        lows, highs = fitting(*self.cores(self.origins(np.arange(len(self)))), size)
        return lows[(highs > lows).all(axis=1)], highs[(highs > lows).all(axis=1)]

    def scene_numbers(self, index: np.ndarray) -> np.ndarray:
        return np.full(len(index), self.scene)

    def owned(self, index: np.ndarray) -> np.ndarray:
        """On a full grid a cell belongs to the nearest window, and otherwise to the first that covers it."""
        origins = self.origins(index)
        if not self.full:
            return self.owned_by(self._owners, index, origins)
        owned = np.ones((len(index), *self.spans), bool)
        for column, axis in enumerate(self.grid.axes):
            start, stop = axis.nearest(origins[:, column, None])
            cells = origins[:, column, None] + np.arange(self.spans[column]) - self.halo[column]
            others = [1 + other for other in range(len(self.dims)) if other != column]
            owned &= np.expand_dims((cells >= start) & (cells < np.minimum(stop, axis.length)), others)
        return owned

    @cached_property
    def _owners(self) -> Owners:
        lows, highs = self.cores(self.origins(np.arange(len(self))))
        return Owners(np.insert(lows, 0, 0, axis=1), np.insert(highs, 0, 1, axis=1))

    def owned_by(self, owners: Owners, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        owned = np.empty((len(index), *self.spans), bool)
        for row, (number, start) in enumerate(zip(index, origins - self.halo, strict=True)):
            owned[row] = owners.owned(number, tuple(map(slice, start, start + self.spans)))
        return owned

    def numbers(self, block: Box, start: int, stop: int) -> np.ndarray:
        """The windows at places `start:stop`, in C order, of a block of grid positions."""
        inner = np.unravel_index(np.arange(start, stop), [s.stop - s.start for s in block])
        positions = [i + s.start for i, s in zip(inner, block, strict=True)]
        numbers = np.ravel_multi_index(positions, self.grid.counts)
        if self.kept is None or not len(self.kept):
            return numbers if self.kept is None else self.kept
        found = np.minimum(np.searchsorted(self.kept, numbers), len(self.kept) - 1)
        return found[self.kept[found] == numbers]

    def settings(self) -> dict[str, Any]:
        """What resuming compares."""
        axes = self.grid.axes
        values = {"size": self.size, "stride": [a.stride for a in axes], "halo": self.halo, "pad": self.pad}
        chosen = {"where": self.kept, "at": self.scattered}
        by_dim = {name: dict(zip(self.dims, value, strict=True)) for name, value in values.items()}
        digests = {name: None if value is None else digest(value) for name, value in chosen.items()}
        return {**by_dim, "edge": axes[0].edge, **digests}

    def is_like(self, other: Any) -> bool:
        """Whether `other` numbers the same windows, as a pickled copy does."""
        if not isinstance(other, Placement) or (other.grid, other.halo) != (self.grid, self.halo):
            return False
        return all(np.array_equal(getattr(self, a), getattr(other, a)) for a in ("kept", "scattered"))

    def name_windows(self, index: np.ndarray) -> str:
        """For the note on an exception."""
        at = dict(zip(self.dims, self.origins(index[:1])[0].tolist(), strict=True))
        if len(index) == 1:
            return f"window {index[0]}, at {at}"
        return f"the batch of {len(index)} windows from window {index[0]}, at {at}, to window {index[-1]}"

    def _cells(self, origins: np.ndarray) -> dict[Hashable, np.ndarray]:
        cells = {}
        for column, dim in enumerate(self.dims):
            cells[dim] = origins[:, column, None] + np.arange(self.spans[column]) - self.halo[column]
            if self.pad[column] == "wrap":
                cells[dim] %= self.frame.sizes[dim]
        return cells

    def _of_member(self, name: Hashable) -> "Placement":
        """The same windows in the cells of a nested member."""
        rates = self.rates(name)
        sizes = zip(self.lengths, self.size, rates, strict=True)
        grid = Grid(tuple(WindowAxis(int(n * rate), int(size * rate), 1) for n, size, rate in sizes))
        halo = tuple(scaled(np.array(self.halo), rates).tolist())
        return Placement(self.nested[name], self.dims, grid, halo, self.pad, {name: self.variables[name]})

    def label_window(self, data: Any, origins: np.ndarray) -> Any:
        starts = dict(zip(self.dims, (origins[0] - self.halo).tolist(), strict=True))
        frame = frame_of_window(self.frame, {dim: at[0] for dim, at in self._cells(origins).items()}, starts)
        labelled = self._dress(data, frame, (), {})
        for name in self.nested:
            labelled[name] = self._of_member(name).label_window(data[name], scaled(origins, self.rates(name)))
        return labelled

    def label_batch(self, data: Any, index: np.ndarray, origins: np.ndarray | None = None) -> Any:
        origins = self.origins(index) if origins is None else origins
        axes = zip(self.dims, self.spans, self.halo, strict=True)
        offsets = {dim: np.arange(span) - halo for dim, span, halo in axes}
        frame = frame_of_windows(self.frame, index, self._cells(origins), offsets)
        labelled = self._dress(data, frame, (WINDOW,), {dim: f"{dim}_offset" for dim in self.dims})
        for name in self.nested:
            own = self._of_member(name).label_batch(data[name], index, scaled(origins, self.rates(name)))
            labelled[name] = own.rename(
                {key: f"{key}_{name}" for key, v in own.coords.items() if v.dims and key != WINDOW}
            )
        return xr.Dataset(labelled) if isinstance(labelled, dict) else labelled

    def _dress(self, data: Any, frame: Frame, first: tuple[str, ...], names: dict[Hashable, str]) -> Any:
        arrays = {}
        for name, (dims, attrs) in self.variables.items():
            own = frame.only([*first, *(names.get(dim, dim) for dim in dims)])
            cells = data[name] if isinstance(data, dict) else data
            arrays[name] = cells if name in self.nested else own.dress(cells, name, attrs)
        return arrays if isinstance(data, dict) else next(iter(arrays.values()))
