"""`tw.mosaic`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import xarray as xr

from tilewise.coords.agreement import disagreement
from tilewise.coords.axes import orientation
from tilewise.coords.earth.crs import crs_of, units_per_coordinate
from tilewise.coords.earth.ground import Line, bounds_in, is_rotated, line_of, on_lines
from tilewise.coords.frame import Frame
from tilewise.geometry.boxes import Box, box_size, intersect, whole
from tilewise.geometry.taps import snapped
from tilewise.runtime.checks import one_of
from tilewise.runtime.types import Data, Many, PerDimension, Resampling
from tilewise.runtime.warning import warn_user
from tilewise.storage.variables import Variable
from tilewise.views import grids, values
from tilewise.views.base import dressed, mask_dims, mask_over, nodata_for_gaps
from tilewise.views.mosaicked import OVERLAPS, Mosaicked, Tile
from tilewise.views.parts import Part, open_parts
from tilewise.views.resample import checked_method, onto

#: Two files of one grid differ by up to this much of a cell, from rounding.
_ROUNDING = 1e-3
_MOST_PATCHES = 2**22


def mosaic(
    sources: Many,
    *,
    like: Data | None = None,
    crs: Any = None,
    spacing: PerDimension[float] | None = None,
    method: Resampling | None = None,
    overlap: Literal["first", "last", "mean", "max"] = "first",
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """Join files or arrays in space, by default on the first one's grid, extended. Only their headers are read.

    Ground that none has is nodata; integers that declare no nodata get 0 there, and a `valid_mask`.

    Args:
        sources: A list of paths or arrays, a glob or a folder, as for `tw.stack`.
        like: An array or a path whose grid and CRS to take.
        crs: Such as `"EPSG:32633"`.
        spacing: The size of a cell, as in `tw.resample`.
        method: As in `tw.resample`, for the sources whose cells are not those of the grid.
        overlap: Of several valid cells in one place, take the `"first"`, the `"last"`, their `"mean"` or their `"max"`.
        storage_options: For URLs, as in `tw.open`.

    Returns:
        A lazy `DataArray`.
    """
    grids.require_one_grid(like, crs, spacing)
    one_of("overlap", overlap, OVERLAPS)
    parts = values.alike(open_parts(sources, None, storage_options))
    first = parts[0]
    if first.variable.source.dtype.kind not in "biuf" and overlap in ("mean", "max"):
        raise TypeError(f"overlap={overlap!r} needs real numbers, not {first.variable.source.dtype}.")
    method = method and checked_method(first, method)
    target = None if like is None else grids.like_part(like, storage_options)
    grid = _Grid.of(first, _first_grid(first, target, crs, spacing))
    ends, aligned = _extents(parts, grid, fixed=like is not None)
    if like is None:
        low, high = np.floor(ends[..., 0].min(axis=0)), np.ceil(ends[..., 1].max(axis=0))
        grid, ends = grid.part(low, high), ends - low[:, None]
    if not aligned.all():
        method = method or checked_method(parts[int(np.argmin(aligned))], None)
    frame = _frame(parts, grid)
    boxes = [grid.box(own, frame) for own in ends]
    inside = [i for i, box in enumerate(boxes) if box_size(intersect(box, whole(frame.shape)))]
    if not inside:
        warn_user("Every source lies outside that grid, so every cell is nodata. Check the CRSs.")
    tiles = []
    for number in inside or [0]:
        part, box = parts[number], boxes[number]
        if aligned[number] or not inside:
            tiles.append(Tile(part.variable, box))
        else:
            box = intersect(box, whole(frame.shape))
            tiles.append(Tile(part.variable, box, partial(_resampled, part, grid, box, method)))

    has_gaps = any(tile.resampled or tile.variable.mask for tile in tiles) or not _covers(tiles, frame)
    nodata = nodata_for_gaps(first.variable) if has_gaps else first.variable.held_nodata
    mask = None
    if has_gaps and nodata is None:
        dims = mask_dims([tile.variable for tile in tiles], grid.pairs)
        axes = [first.variable.dims.index(dim) for dim in dims]
        masks = [_mask_tile(tile, axes) for tile in tiles]
        shown = Mosaicked(masks, tuple(frame.shape[axis] for axis in axes), False, "first", method)
        mask = Variable(shown, tuple(frame.dims[axis] for axis in axes))
    source = Mosaicked(tiles, frame.shape, nodata, overlap, method)
    return dressed(Variable(source, frame.dims, values.common_attrs(parts), nodata, mask), frame, first.name)


def _first_grid(first: Part, like: Any, crs: Any, spacing: Any) -> Part:
    if like is not None:
        return like
    if crs is None and is_rotated(first.frame) and first.frame.has_crs:
        crs = crs_of(first.frame)
    if crs is not None:
        same = (
            first.frame.has_crs
            and not is_rotated(first.frame)
            and crs_of(first.frame) == grids.parsed_crs(crs)
        )
        if not same:
            return grids.in_crs(first, crs, spacing)
    return first if spacing is None else first.replaced(first.variable, grids.spaced(first, spacing)[0])


@dataclass(frozen=True, eq=False)
class _Grid:
    """The cells of `like` along `lines`. `pairs` has its name for each spatial dimension of the sources."""

    like: Part
    pairs: dict[Hashable, Hashable]
    lines: dict[Hashable, Line]

    @classmethod
    def of(cls, first: Part, like: Part) -> "_Grid":
        pairs = grids.paired(first, like)
        # A single depth has no extent, and must agree like a band.
        pairs = {
            dim: twin
            for dim, twin in pairs.items()
            if first.frame.sizes[dim] > 1 or line_of(first.frame, dim)
        }
        if first.frame.has_crs and first.frame.plane:
            pairs = {dim: twin for dim, twin in pairs.items() if dim in first.frame.plane}
        return cls(like, pairs, {twin: _line(like.title, like.frame, twin) for twin in pairs.values()})

    def part(self, low: Sequence[float] | np.ndarray, high: Sequence[float] | np.ndarray) -> "_Grid":
        """The cells from `low` to `high`, which may lie beyond these."""
        lines = {}
        for (dim, line), start, stop in zip(self.lines.items(), low, high, strict=True):
            count = grids.require_countable(dim, stop - start)
            lines[dim] = Line(line.corner + line.step * float(start), line.step, count)
        return _Grid(
            self.like.replaced(self.like.variable, on_lines(self.like.frame, lines)), self.pairs, lines
        )

    def box(self, ends: np.ndarray, frame: Frame) -> Box:
        spans = {
            dim: slice(math.floor(a), math.ceil(b))
            for dim, (a, b) in zip(self.lines, ends.tolist(), strict=True)
        }
        return tuple(spans.get(dim) or slice(0, n) for dim, n in frame.sizes.items())


def _line(title: str, frame: Frame, dim: Hashable) -> Line:
    if (line := line_of(frame, dim)) is None:
        raise ValueError(
            f"{title} has no evenly spaced coordinate along {dim!r}, so its place in a mosaic is not known. Give it "
            "one, or use tw.stack for files that lie on one another."
        )
    return line


def _extents(parts: Sequence[Part], grid: _Grid, fixed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Where each part starts and ends among the grid's cells, `(parts, dims, 2)`, and whether its cells are those."""
    like, crs = grid.like, crs_of(grid.like.frame)
    models = {id(part.model): part for part in reversed(parts)}

    @cache
    def measured(model: int) -> list[tuple[Line, float]] | None:
        """Files that are alike share this: their lines, each with its units in the grid's. None if it needs warping."""
        part = models[model]
        grids.require_comparable((part.title, like.title), part.model, like.frame)
        if grids.needs_warping(part.model, like.frame):
            return None
        factors = [grids.unit_factor(like.frame, twin, part.model, dim) for dim, twin in grid.pairs.items()]
        return list(zip([_line(part.title, part.model, dim) for dim in grid.pairs], factors, strict=True))

    ends, steps = np.empty((len(parts), len(grid.lines), 2)), np.zeros((len(parts), len(grid.lines)))
    for number, part in enumerate(parts):
        if (lines := measured(id(part.model))) is None:
            own = grids.raster_of(part.title, part.frame)
            bounds = bounds_in(crs, crs_of(part.frame), own.transform, own.shape).reshape(2, 2)
            if not np.isfinite(bounds).all():
                raise ValueError(
                    f"{part.title} reaches beyond the ground of the mosaic's CRS. Choose another crs."
                )
            bounds = bounds / units_per_coordinate(like.frame, crs)
            ends[number] = [bounds[:, int(like.frame.direction(dim) == "Y")] for dim in grid.lines]
            continue
        for axis, (dim, (line, factor)) in enumerate(zip(grid.pairs, lines, strict=True)):
            corner, step, length = part.moved.get(dim, line)
            ends[number, axis] = corner * factor, (corner + step * length) * factor
            steps[number, axis] = length
    aligned = np.ones(len(parts), bool)
    for axis, (dim, line) in enumerate(grid.lines.items()):
        if grids.is_longitude(like.frame, dim):
            aligned &= _turn(ends[:, axis], line, fixed)
        ends[:, axis] = (ends[:, axis] - line.corner) / line.step
    near = snapped(ends, _ROUNDING)
    aligned &= ((near % 1 == 0).all(axis=2) & (np.diff(near)[..., 0] == steps)).all(axis=1)
    return np.sort(near, axis=2), aligned


def _turn(ends: np.ndarray, line: Line, fixed: bool) -> np.ndarray:
    """Move longitudes by whole turns: onto a `fixed` line, else so that they span the least.

    A source that reaches a fixed line from both sides is given all of it. Returns which were not.
    """
    low, high = np.sort(ends, axis=1).T
    if fixed:
        west, east = sorted((line.corner, line.corner + line.step * line.length))
        turns = 360 * np.round((low + high - west - east) / 720)
        ends -= turns[:, None]
        slack = abs(line.step) * _ROUNDING
        twice = (low - turns + 360 < east - slack) | (high - turns - 360 > west + slack)
        ends[twice] = west, east
        return ~twice
    if high.max() - low.min() > 361:  # Some count from 0, and some from -180.
        turns = 360 * np.floor((low - low.min()) / 360)
        ends -= turns[:, None]
        low, high = low - turns, high - turns
    order = np.argsort(low)
    gaps = low[order][1:] - np.maximum.accumulate(high[order])[:-1]
    if len(gaps) and gaps.max() > max(360 - (high.max() - low.min()), 0) + abs(line.step):
        ends[order[: gaps.argmax() + 1]] += 360
        ends -= 360 * (ends.max() > 360)
    return np.ones(len(ends), bool)


def _frame(parts: Sequence[Part], grid: _Grid) -> Frame:
    first = parts[0]
    others, differing = [dim for dim in first.frame.dims if dim not in grid.pairs], set()
    frame = grids.frame_like(first.frame, grid.like.frame, grid.pairs)
    for part in {id(part.model): part for part in reversed(parts)}.values():
        own, usual = (f.only(others).without([f.grid_mapping]) for f in (part.model, first.model))
        if found := disagreement(own, usual, others):
            raise ValueError(
                f"{part.title} and {first.title} {found[1]}. Leave it out, or pass arrays that agree."
            )
        differing |= {
            n for n, v in usual.coords.items() if n not in own.coords or not v.equals(own.coords[n])
        }
        differing |= part.model.coords.keys() - {
            *own.coords,
            *frame.coords,
            *grid.pairs,
            part.model.grid_mapping,
        }
    if differing := differing - {*others, orientation.NAME, "xc", "yc"}:
        warn_user(
            f"The result is without the coordinates {sorted(map(str, differing))}, in which its sources differ."
        )
    return frame.without(differing)


def _resampled(part: Part, grid: _Grid, box: Box, method: str | None) -> Variable:
    spans = [box[part.variable.dims.index(dim)] for dim in grid.pairs]
    like = grid.part([s.start for s in spans], [s.stop for s in spans]).like
    bare = part.frame.without(name for name, coord in part.frame.coords.items() if coord.ndim > 1)
    like = like.replaced(like.variable, like.frame.only(grid.lines))
    variable = onto(part.replaced(replace(part.variable, attrs={}), bare), like, method).variable
    return replace(variable, dims=part.variable.dims, mask=_renamed(variable, part.variable.dims))


def _renamed(variable: Variable, dims: Sequence[Hashable]) -> Variable | None:
    """Its mask, were its own dimensions called `dims`."""
    mask = variable.mask
    return mask and replace(mask, dims=tuple(dims[variable.dims.index(dim)] for dim in mask.dims))


def _mask_tile(tile: Tile, axes: Sequence[int]) -> Tile:
    dims = [tile.variable.dims[axis] for axis in axes]
    resampled = tile.resampled and partial(_resampled_mask, tile.resampled, dims)
    return Tile(mask_over(tile.variable, dims), tuple(tile.box[axis] for axis in axes), resampled)


def _resampled_mask(resampled: Any, dims: Sequence[Hashable]) -> Variable:
    return mask_over(resampled(), dims)


def _covers(tiles: Sequence[Tile], frame: Frame) -> bool:
    """Whether the tiles leave no hole. Where their borders cut the ground into too many patches, one is assumed."""
    ends = np.array([[(s.start, s.stop) for s in intersect(tile.box, whole(frame.shape))] for tile in tiles])
    cuts = [np.unique([0, n, *ends[:, axis].ravel()]) for axis, n in enumerate(frame.shape)]
    if math.prod(map(len, cuts)) > _MOST_PATCHES:
        return False
    places = np.stack([np.searchsorted(cut, ends[:, axis]) for axis, cut in enumerate(cuts)], axis=1)
    covered = np.zeros([len(cut) - 1 for cut in cuts], bool)
    for own in places.tolist():
        covered[tuple(slice(*span) for span in own)] = True
    return bool(covered.all())
