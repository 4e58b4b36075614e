"""The grid that `like`, `crs` and `spacing` ask for, and where its cells lie among a source's."""

import math
import numbers
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.agreement import crs_name, is_time, same_crs, same_values
from tilewise.coords.axes import orientation
from tilewise.coords.axes.rulers import letter_of
from tilewise.coords.axes.units import METERS, unit_name
from tilewise.coords.earth.crs import crs_of, ground_transform, units_per_coordinate
from tilewise.coords.earth.ground import (
    Line,
    applied,
    bounds_in,
    has_control,
    is_rotated,
    line_of,
    nearest_turn,
    on_lines,
    raster_frame,
    transformer,
)
from tilewise.coords.frame import Frame
from tilewise.coords.regrid import Move, bare, regrid
from tilewise.geometry.taps import Stretch, snapped
from tilewise.runtime.checks import by_name, is_sequence, require_at_most
from tilewise.runtime.extras import require
from tilewise.views.parts import Part
from tilewise.views.warped import Raster

#: On the coordinates that `spacing` gives a dimension that had none.
_IN_CELLS = {"comment": "in cells of the source"}
#: Along an axis. Unless it has few cells, a result is at most so many times as fine as its source.
_MOST_CELLS, _FEW_CELLS, _MOST_FINER = 2**27, 2**20, 2**12
#: How many times as long as the source one new cell may be.
_MOST_SPANS = 2**12


def like_part(like: Any, storage_options: Any) -> Part:
    return Part.of(
        like[next(iter(like.data_vars))] if isinstance(like, xr.Dataset) else like,
        "like",
        None,
        storage_options,
    )


def require_one_grid(like: Any, crs: Any, spacing: Any) -> None:
    if like is not None and (crs is not None or spacing is not None):
        raise ValueError("like gives the whole grid. Leave out crs and spacing, or like.")


def _is_numeric(frame: Frame, dim: Hashable, kinds: str = "iuf") -> bool:
    index = frame.index(dim)
    return index is not None and index.dtype.kind in kinds


def _is_measured(frame: Frame, dim: Hashable) -> bool:
    return not is_time(frame, dim) and letter_of(frame, dim) != "c"


def paired(part: Part, like: Part) -> dict[Hashable, Hashable]:
    """The dimensions to resample, each with its name in `like`: spatial ones, and those that both have floats along."""
    own, other, pairs, numbered = part.frame, like.frame, {}, {}
    directions = {other.direction(dim): dim for dim in other.dims if other.direction(dim)}
    for dim in own.dims:
        if (twin := dim if dim in other.sizes else directions.get(own.direction(dim))) is None:
            continue
        if dim in own.spatial or twin in other.spatial:
            pairs[dim] = twin
        elif _is_measured(own, dim) and (_is_numeric(own, dim) or _is_numeric(other, twin)):
            numbered[dim] = twin
    measured = {d: t for d, t in numbered.items() if _is_numeric(own, d, "f") and _is_numeric(other, t, "f")}
    pairs = {dim: twin for dim in own.dims if (twin := (pairs | measured if pairs else numbered).get(dim))}
    if not pairs:
        raise ValueError(
            f"{part.title}, {own.sizes}, and {like.title}, {other.sizes}, share no dimension with coordinates in "
            "space. Name their dimensions alike, and give them coordinates."
        )
    return pairs


def require_comparable(titles: tuple[str, str], a: Frame, b: Frame) -> None:
    """Refuse two frames whose coordinates cannot be turned into one another's."""
    for title, frame in zip(titles, (a, b), strict=True):
        if has_control(frame):
            raise ValueError(
                f"{title} is placed by control points, and not on a grid. Warp it first, with gdalwarp."
            )
    if a.has_crs != b.has_crs:
        (lacking, having), placed = titles if b.has_crs else titles[::-1], b if b.has_crs else a
        raise ValueError(
            f"{lacking} has no CRS, but {having} has {crs_name(placed.placing)}. Give it its own, as in "
            ".rio.write_crs(4326) for latitudes and longitudes, or with gdal_edit -a_srs."
        )
    first, second = (np.eye(3) if (d := orientation.directions_of(f)) is None else d for f in (a, b))
    if not np.allclose(first, second, atol=1e-5):
        raise ValueError(
            f"The axes of {titles[0]} and {titles[1]} point in different directions, {first.round(4).tolist()} and "
            f"{second.round(4).tolist()}, and volumes are resampled only along their axes. Turn one first, with "
            "nibabel.processing.resample_from_to."
        )


def needs_warping(a: Frame, b: Frame) -> bool:
    return (a.has_crs and not same_crs(a.placing, b.placing)) or is_rotated(a) or is_rotated(b)


def raster_of(title: str, frame: Frame) -> Raster:
    crs = crs_of(frame)
    if frame.has_crs and crs is None:
        raise ValueError(f"PROJ does not understand the CRS of {title}. Set it with .rio.write_crs.")
    if frame.plane is None or (transform := ground_transform(frame, crs)) is None:
        raise ValueError(
            f"{title}, {frame.sizes}, needs evenly spaced x and y coordinates for this. Give it some, or even them "
            "out with tw.resample(data, spacing=…)."
        )
    return Raster.of(crs, transform, tuple(frame.sizes[dim] for dim in frame.plane))


def _edges(title: str, frame: Frame, dim: Hashable) -> tuple[np.ndarray, np.ndarray]:
    """The centres of a dimension's cells and their edges, in its coordinate's units, or else in cells."""
    values = frame.along(dim)
    line = line_of(frame, dim) or (Line(-0.5, 1, frame.sizes[dim]) if values is None else None)
    if line is not None:
        return line.centres, line.corner + line.step * np.arange(line.length + 1)
    assert values is not None
    steps = np.diff(values.astype(float)) if values.dtype.kind in "iuf" else np.zeros(1)
    if not len(values) or not ((steps > 0).all() or (steps < 0).all()):
        raise ValueError(
            f"The coordinate {dim!r} of {title} must be numbers that rise or fall. Use .sortby({dim!r})."
        )
    centres = values.astype(float)
    if len(centres) == 1:
        return centres, centres + np.array([-0.5, 0.5]) * 1e-6 * max(abs(centres[0]), 1)
    return centres, np.concatenate(
        [[centres[0] - steps[0] / 2], centres[1:] - steps / 2, [centres[-1] + steps[-1] / 2]]
    )


def unit_factor(frame: Frame, dim: Hashable, other: Frame, twin: Hashable) -> float:
    """The units of `frame` along `dim` in one of `other` along `twin`."""
    if frame.has_crs and dim in (frame.plane or ()):
        row, crs = int(frame.direction(dim) == "Y"), crs_of(frame)
        return float(units_per_coordinate(other, crs)[row] / units_per_coordinate(frame, crs)[row])
    own, its = (
        unit_name(getattr(i, "attrs", {}).get("units"), "space")
        for i in (frame.index(dim), other.index(twin))
    )
    return METERS[its] / METERS[own] if own and its else 1.0


def is_longitude(frame: Frame, dim: Hashable) -> bool:
    if frame.has_crs and frame.direction(dim) == "X" and (crs := crs_of(frame)) is not None:
        return bool(crs.is_geographic)
    return dim in frame.coords and frame.is_longitude(dim)


def stretch_of(part: Part, dim: Hashable, like: Part, twin: Hashable) -> Stretch:
    """Where the cells of `like` along `twin` lie among those of `part` along `dim`."""
    own, other, n = part.frame, like.frame, part.frame.sizes[dim]
    first, second = own.index(dim), other.index(twin)
    factor = unit_factor(own, dim, other, twin)
    if (
        n == other.sizes[twin]
        and factor == 1
        and (first is None or second is None or same_values(first.values, second.values))
    ):
        return Stretch.even(n, n, 0, 1)
    for each, index, twin_index in ((part, first, second), (like, second, first)):
        counted = twin_index is not None and twin_index.attrs == _IN_CELLS
        if index is None and not counted and line_of(each.frame, dim if each is part else twin) is None:
            raise ValueError(
                f"{each.title} has no coordinate along {dim!r}, so it is not known where its cells lie. "
                "Give it one, with .assign_coords."
            )
    centres, edges = (values * factor for values in _edges(like.title, other, twin))
    return _stretch(part, dim, centres, np.column_stack([edges[:-1], edges[1:]]))


def _stretch(part: Part, dim: Hashable, centres: np.ndarray, ends: np.ndarray) -> Stretch:
    (old, edges), n = _edges(part.title, part.frame, dim), part.frame.sizes[dim]
    periodic, even = False, line_of(part.frame, dim) is not None
    if is_longitude(part.frame, dim):
        turns = 360 * np.floor((centres - (edges[0] + edges[-1]) / 2) / 360 + 0.5)
        centres, ends = centres - turns, ends - turns[:, None]
        periodic = abs(abs(edges[-1] - edges[0]) - 360) < 0.01 * 360 / n

    def among(values: np.ndarray, known: np.ndarray, places: np.ndarray) -> np.ndarray:
        if even:
            return snapped(
                (values - edges[0]) / (edges[-1] - edges[0]) * n, _rounding(part.frame, dim, edges)
            )
        sign = np.sign(edges[-1] - edges[0])
        return snapped(np.interp(sign * values, sign * known, places, -1, n + 1))

    through = np.concatenate([edges[:1], old, edges[-1:]]), np.concatenate([[0], np.arange(n) + 0.5, [n]])
    ends = np.sort(among(ends, edges, np.arange(n + 1)), axis=1)
    return Stretch(n, among(centres, *through), ends, None if even else np.abs(np.diff(edges)), periodic)


def _rounding(frame: Frame, dim: Hashable, edges: np.ndarray) -> float:
    """How far off a place may be, in cells, for the width of the coordinate's floats."""
    single = getattr(frame.index(dim), "dtype", None) == np.float32
    error = 2 * float(np.spacing(np.float32(np.abs(edges).max()))) if single else 0
    return min(max(error / abs(edges[1] - edges[0]), 1e-6), 0.01)


def frame_like(frame: Frame, like: Frame, pairs: Mapping[Hashable, Hashable]) -> Frame:
    """`frame` with the cells of `like` along the paired dimensions, which take its names."""
    placing = {frame.grid_mapping, orientation.NAME}
    kept = {
        n: v for n, v in frame.coords.items() if not pairs.keys() & set(v.dims) and n not in pairs.values()
    }
    taken = {
        n: v
        for n, v in like.only(pairs.values()).coords.items()
        if v.dims or n in (like.grid_mapping, orientation.NAME)
    }
    if taken.keys() & {like.grid_mapping, orientation.NAME}:
        kept = {name: coord for name, coord in kept.items() if name not in placing}
    sizes = {
        pairs.get(dim, dim): like.sizes[pairs[dim]] if dim in pairs else n for dim, n in frame.sizes.items()
    }
    return Frame(sizes, {name: bare(coord) for name, coord in (kept | taken).items()}, frame.declared_spatial)


def spacings(spacing: Any, frame: Frame) -> dict[Hashable, float]:
    """`spacing` by dimension. It is a dict, a tuple for the last spatial dimensions, or one number for them all."""
    spatial = [dim for dim in frame.spatial or frame.dims if frame.spatial or _is_measured(frame, dim)]
    if is_sequence(spacing):
        if len(spacing) > len(spatial):
            raise ValueError(
                f"spacing={tuple(spacing)} has more entries than the spatial dimensions {spatial}."
            )
        spacing = dict(zip(spatial[len(spatial) - len(spacing) :], spacing, strict=True))
    elif not isinstance(spacing, Mapping):
        if not frame.spatial and len(spatial) > 2:
            raise ValueError(
                f"spacing={spacing} is ambiguous: none of the dimensions {frame.sizes} is known to be spatial. "
                "Give a dict by dimension, or a tuple."
            )
        spacing = {dim: spacing for dim in spatial if frame.sizes[dim] > 1 or line_of(frame, dim)}
    found = by_name("spacing", spacing, frame.dims)
    for dim, step in found.items():
        if isinstance(step, bool) or not isinstance(step, numbers.Real) or not 0 < float(step) < math.inf:
            raise ValueError(f"spacing of {dim!r} must be a number above 0, not {step!r}.")
    return {dim: float(step) for dim, step in found.items()}


def require_countable(dim: Hashable, count: float, old: float = math.inf) -> int:
    """The cells that cover a length of `count` of them, where the source has about `old`."""
    fix = "Check the CRS, and that spacing is in its units."
    most = int(min(max(_MOST_FINER * old, _FEW_CELLS), _MOST_CELLS))
    require_at_most(count, most, f"Along {dim!r}, the result would have", fix, "cells")
    require_at_most(
        1 / max(count, 1e-300),
        _MOST_SPANS,
        f"Along {dim!r}, one cell of that spacing would span the source",
        fix,
        "times",
    )
    return max(math.ceil(count - 1e-4), 1)


def spaced(part: Part, spacing: Any) -> tuple[Frame, dict[Hashable, Stretch]]:
    """The frame with cells of this size from its outer corner, and as many as cover it."""
    frame, moves, lines, stretches = part.frame, {}, {}, {}
    if is_rotated(frame):
        raise ValueError(
            f"{part.title} is a rotated raster. Name its own CRS in crs= too, which puts north up."
        )
    for dim, size in spacings(spacing, frame).items():
        n, (_, edges) = frame.sizes[dim], _edges(part.title, frame, dim)
        extent = edges[-1] - edges[0]
        line = Line(edges[0], math.copysign(size, extent), require_countable(dim, abs(extent) / size, n))
        if line_of(frame, dim) is None:
            borders = line.corner + line.step * np.arange(line.length + 1)
            stretch = _stretch(part, dim, line.centres, np.column_stack([borders[:-1], borders[1:]]))
            lines[dim] = line
            stretches[dim] = replace(stretch, centres=stretch.centres.clip(0, n), covered=True)
        else:
            step = float(snapped(np.array(size * n / abs(extent))))
            moves[dim] = Move(line.length, (step - 1) / 2, step)
            periodic = is_longitude(frame, dim) and abs(abs(extent) - 360) < 0.01 * 360 / n
            stretches[dim] = replace(Stretch.even(n, line.length, 0, step, covered=True), periodic=periodic)
    spaced_frame = on_lines(regrid(frame, None, moves), lines)
    for dim in lines.keys() - frame.coords.keys():
        spaced_frame.coords[dim].attrs = dict(_IN_CELLS)
    return spaced_frame, stretches


def parsed_crs(crs: Any) -> Any:
    rasterio = require("rasterio", "geo")
    try:
        with rasterio.Env():  # It keeps PROJ's own message off the terminal.
            return rasterio.CRS.from_user_input(crs)
    except ValueError as error:
        raise ValueError(f'crs={crs!r} is not a CRS: {error}. Give a code such as "EPSG:32633".') from None


def in_crs(part: Part, crs: Any, spacing: Any) -> Part:
    """A grid in `crs` that covers the part, north up. Without `spacing` it is the one that GDAL suggests."""
    target = parsed_crs(crs)
    placed = raster_frame(target, Line(0, -1, 2), Line(0, 1, 2))
    require_comparable((part.title, "the result"), part.frame, placed)
    old, own = raster_of(part.title, part.frame), crs_of(part.frame)
    west, south, east, north = bounds = bounds_in(target, own, old.transform, old.shape)
    if not np.isfinite(bounds).all():
        raise ValueError(
            f"{part.title} reaches beyond the ground of {crs_name(placed.placing)}. Give like= instead."
        )
    # As GDAL does it, the diagonal keeps its number of cells.
    corners = applied(old.transform, np.array([0, old.shape[1]]), np.array([0, old.shape[0]]))
    x, y = transformer(old.crs, target.to_wkt()).transform(*corners)
    x = nearest_turn(x, (west + east) / 2) if target.is_geographic else x
    diagonal, longest = math.hypot(x[1] - x[0], y[1] - y[0]), math.hypot(east - west, north - south)
    size = (diagonal if longest / 8 < diagonal < math.inf else longest) / math.hypot(*old.shape)
    if spacing is None:
        steps = (size, size)
        counts = [max(round(length / size), 1) for length in (north - south, east - west)]
    else:
        names = dict(zip(part.frame.plane or (), "yx", strict=True))
        spacing = (
            {names.get(key, key): n for key, n in spacing.items()}
            if isinstance(spacing, Mapping)
            else spacing
        )
        steps = (given := spacings(spacing, placed)).get("y", size), given.get("x", size)
        counts = [
            require_countable("y", (north - south) / steps[0], max(old.shape)),
            require_countable("x", (east - west) / steps[1], max(old.shape)),
        ]
    lines: dict[Hashable, Line] = {
        "y": Line(north, -steps[0], counts[0]),
        "x": Line(west, steps[1], counts[1]),
    }
    return replace(part, title="the result", model=on_lines(placed, lines), moved={})
