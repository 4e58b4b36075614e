"""The labels of a result whose cells are not the source's."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import xarray as xr

from tilewise.coords.affine import cell_size, moved_crs
from tilewise.coords.frame import Frame
from tilewise.coords.positions import is_regular, values_at

# These describe the old cells, or point to variables that the result lacks.
_STALE = ("bounds", "climatology", "actual_range", "valid_range", "valid_min", "valid_max", "_ChunkSizes")


@dataclass(frozen=True)
class Move:
    """`count` new cells along one dimension, centred at source positions `first`, `first + step`…

    Source cell `i` is centred at position `i`.

    Args:
        last: The last centre, if it is out of step.
        last_if_irregular: The same, but only where the source's coordinate is not evenly spaced.
    """

    count: int
    first: float
    step: float
    last: float | None = None
    last_if_irregular: float | None = None

    @classmethod
    def blocks(cls, length: int, factor: int) -> "Move":
        """To the centres of blocks of `factor` cells, of which the last may be short."""
        count = -(-length // factor)
        return cls(count, (factor - 1) / 2, factor, last_if_irregular=((count - 1) * factor + length - 1) / 2)

    def positions(self, cells: slice = slice(None)) -> np.ndarray:
        numbers = np.arange(*cells.indices(self.count))
        positions = self.first + self.step * numbers.astype(np.float64)
        return positions if self.last is None else np.where(numbers == self.count - 1, self.last, positions)

    def positions_along(self, values: np.ndarray | None) -> np.ndarray:
        """All the positions, where the source's coordinate has these values."""
        positions = self.positions()
        irregular = values is not None and len(values) > 1 and not is_regular(values)
        if irregular and self.last_if_irregular is not None:
            positions[-1:] = self.last_if_irregular
        return positions


def regrid(frame: Frame, dims: Sequence[Hashable] | None, moves: Mapping[Hashable, Move | int]) -> Frame:
    """The frame of a result with `dims` (None: the source's).

    A dimension in `moves` gets new cells, or is new and of that size. The others keep their coordinates.
    """
    sizes: dict[Hashable, int] = {}
    moved: dict[Hashable, Move] = {}
    for dim in frame.dims if dims is None else dims:
        move = moves.get(dim, frame.sizes.get(dim, 0))
        sizes[dim] = move.count if isinstance(move, Move) else move
        if isinstance(move, Move) and astuple(move)[:4] != (frame.sizes[dim], 0, 1, None):
            moved[dim] = move
    kept = {dim for dim in sizes if dim not in moved and not isinstance(moves.get(dim), int)}
    coords = {}
    for name, coord in frame.coords.items():
        if name in moved and coord.dims == (name,):
            step = cell_size(frame, name) if coord.size == 1 else None
            centres = values_at(coord.values, moved[name].positions_along(coord.values), step)
            coords[name] = bare(xr.Variable(coord.dims, centres, coord.attrs))
        elif set(coord.dims) <= kept and (name not in sizes or name in kept):
            coords[name] = bare(coord)
    edges = {d: (m.first + (1 - m.step) / 2, m.step) if m.last is None else None for d, m in moved.items()}
    lost = {dim: None for dim in frame.plane or () if dim not in kept and dim not in moved}
    crs = {name: bare(coord) for name, coord in moved_crs(frame, edges | lost).items()}
    return Frame(sizes, coords | crs, frame.declared_spatial)


def bare(coord: xr.Variable) -> xr.Variable:
    """A coordinate without the chunks, codecs and packing of the file that it came from."""
    copy = coord.copy(deep=False)
    copy.attrs = {key: value for key, value in coord.attrs.items() if key not in _STALE}
    copy.encoding = {}
    return copy
