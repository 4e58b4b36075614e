"""Where a set of windows lies, and how it is labelled: everything about it but the cells."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.fingerprint import digest
from tilewise.coords.frame import Frame
from tilewise.coords.windowed import WINDOW, frame_of_window, frame_of_windows
from tilewise.geometry.boxes import Box
from tilewise.geometry.grid import Grid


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

    def label_window(self, data: Any, number: int) -> Any:
        origins = self.origins(np.array([number]))
        starts = dict(zip(self.dims, (origins[0] - self.halo).tolist(), strict=True))
        frame = frame_of_window(self.frame, {dim: at[0] for dim, at in self._cells(origins).items()}, starts)
        return self._dress(data, frame, (), {})

    def label_batch(self, data: Any, index: np.ndarray) -> Any:
        axes = zip(self.dims, self.spans, self.halo, strict=True)
        offsets = {dim: np.arange(span) - halo for dim, span, halo in axes}
        frame = frame_of_windows(self.frame, index, self._cells(self.origins(index)), offsets)
        labelled = self._dress(data, frame, (WINDOW,), {dim: f"{dim}_offset" for dim in self.dims})
        return xr.Dataset(labelled) if isinstance(labelled, dict) else labelled

    def _dress(self, data: Any, frame: Frame, first: tuple[str, ...], names: dict[Hashable, str]) -> Any:
        arrays = {}
        for name, (dims, attrs) in self.variables.items():
            own = frame.only([*first, *(names.get(dim, dim) for dim in dims)])
            arrays[name] = own.dress(data[name] if isinstance(data, dict) else data, name, attrs)
        return arrays if isinstance(data, dict) else next(iter(arrays.values()))
