"""`tw.resample`."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from tilewise.coords.frame import Frame
from tilewise.coords.values import meaning
from tilewise.geometry.taps import BY_AREA, METHODS, Stretch
from tilewise.runtime.checks import one_of
from tilewise.runtime.types import Data, PerDimension, Resampling
from tilewise.runtime.warning import warn_user
from tilewise.storage.variables import Variable
from tilewise.views import grids
from tilewise.views.base import dressed, mask_dims, mask_over, nodata_for_gaps
from tilewise.views.parts import Part
from tilewise.views.regridded import Resampled
from tilewise.views.warped import Warped


def resample(
    data: Data,
    *,
    like: Data | None = None,
    crs: Any = None,
    spacing: PerDimension[float] | None = None,
    method: Resampling | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray | xr.Dataset:
    """An array on another grid, in any number of dimensions, or in another CRS. Nothing is read yet.

    Nodata, NaN and masked cells are left out. Ground that the source lacks is nodata; integers that declare no
    nodata get 0 there, and a `valid_mask`.

    Args:
        data: A path, an xarray object, or any array that jobs take.
        like: An array or a path whose grid and CRS to take. Times and bands stay as they are.
        crs: Such as `"EPSG:32633"`.
        spacing: The size of a cell in the coordinates' units, from the outer corner: one number for the spatial
            dimensions, a tuple for the last of them, or a dict.
        method: `"nearest"`, `"linear"`, `"cubic"`, or by area `"mean"` or `"mode"`. Floats default to `"linear"`.
            Integers must name one, since they may be labels.
        storage_options: For URLs, as in `tw.open`.

    Returns:
        A lazy `DataArray`, or a `Dataset` for one.
    """
    if isinstance(data, xr.Dataset):
        how: dict[str, Any] = {"like": like, "crs": crs, "spacing": spacing, "method": method}
        how["storage_options"] = storage_options
        placed = {
            name: a
            for name, a in data.items()
            if a.ndim and (Frame.of(a).spatial or not Frame.of(data).spatial)
        }
        others = {name: array for name, array in data.items() if name not in placed and array.ndim}
        return xr.Dataset(
            {name: resample(array, **how) for name, array in placed.items()} | others, attrs=data.attrs
        )
    grids.require_one_grid(like, crs, spacing)
    part = Part.of(data, "the source", None, storage_options)
    method = checked_method(part, method)
    if like is not None or crs is not None:
        part = onto(
            part,
            grids.in_crs(part, crs, spacing) if like is None else grids.like_part(like, storage_options),
            method,
        )
        if getattr(part.variable.source, "is_empty", False):
            warn_user("The source lies wholly outside that grid, so every cell is nodata. Check both CRSs.")
    elif spacing is not None:
        part = _along_axes(part, *grids.spaced(part, spacing), method)
    else:
        raise ValueError("resample needs a grid. Pass like=, crs= or spacing=.")
    return dressed(part.variable, part.frame, part.name)


def checked_method(part: Part, method: Any) -> Any:
    dtype = part.variable.source.dtype
    if method is None and dtype.kind in "biu":
        raise ValueError(
            f"{part.title} is {dtype}, so it may be labels, and needs a method to be resampled. "
            'Pass method="nearest" for labels, or method="linear" for an image.'
        )
    method = one_of("method", "linear" if method is None else method, METHODS)
    if dtype.kind not in "biuf" and method != "nearest":
        raise TypeError(f'{part.title} is {dtype}, which only method="nearest" can resample.')
    if method not in ("nearest", "mode") and part.variable.is_labels:
        warn_user(
            f'{part.title} is marked as labels, and method="{method}" can give a label that is not there. '
            'Use method="nearest".'
        )
    return str(method)


def onto(part: Part, like: Part, method: str | None) -> Part:
    """`part` on the grid of `like`. It needs a method only if its cells are not those of that grid."""
    grids.require_comparable((part.title, like.title), part.frame, like.frame)
    pairs = grids.paired(part, like)
    if not grids.needs_warping(part.frame, like.frame):
        stretches = {dim: grids.stretch_of(part, dim, like, twin) for dim, twin in pairs.items()}
        moved = not all(stretch.is_shift for stretch in stretches.values())
        method = (method or checked_method(part, None)) if moved else "nearest"
        return _along_axes(part, grids.frame_like(part.frame, like.frame, pairs), stretches, method)
    old, new = grids.raster_of(part.title, part.frame), grids.raster_of(like.title, like.frame)
    plane: Any = part.frame.plane

    def warped(variable: Variable, method: str) -> Warped:
        return Warped(
            variable, (variable.dims.index(plane[0]), variable.dims.index(plane[1])), old, new, method
        )

    frame = grids.frame_like(part.frame, like.frame, {dim: pairs[dim] for dim in plane})
    method = method or checked_method(part, None)
    part = _made(part, frame, dict.fromkeys(plane, math.nan), warped, method)
    others = {dim: twin for dim, twin in pairs.items() if dim not in plane}
    stretches = {dim: grids.stretch_of(part, dim, like, twin) for dim, twin in others.items()}
    return (
        _along_axes(part, grids.frame_like(frame, like.frame, others), stretches, method) if others else part
    )


def _along_axes(part: Part, frame: Frame, stretches: Mapping[Hashable, Stretch], method: str) -> Part:
    changed = {dim: stretch for dim, stretch in stretches.items() if not stretch.is_identity}

    def resampled(variable: Variable, method: str) -> Resampled:
        return Resampled(variable, {variable.dims.index(dim): s for dim, s in changed.items()}, method)

    return _made(part, frame, {dim: stretch.step for dim, stretch in changed.items()}, resampled, method)


def _made(
    part: Part,
    frame: Frame,
    steps: Mapping[Hashable, float],
    make: Callable[[Variable, str], Any],
    method: str,
) -> Part:
    """The part on `frame`, whose dimensions are its own but for their names. `steps` has those that change."""
    variable, names = part.variable, dict(zip(part.frame.dims, frame.dims, strict=True))
    if 0 in variable.source.shape:
        raise ValueError(f"{part.title} has no cells to resample: {part.frame.sizes}.")
    lost = [
        n
        for n, v in part.frame.coords.items()
        if steps.keys() & set(v.dims) and n not in (*names, *frame.coords)
    ]
    if lost := [name for name in lost if name not in ("xc", "yc")]:
        warn_user(f"The result is without the coordinates {lost} of {part.title}, which lie on its old grid.")
    source, nodata, mask = variable.source, variable.nodata, variable.mask
    if steps:
        source = view = make(variable, method)
        if view.has_gaps or mask is not None:
            nodata, mask = nodata_for_gaps(variable), None
            if nodata is None:
                shown = mask_over(variable, mask_dims([variable], [*steps, *part.frame.spatial]))
                mask = Variable(make(shown, "mode" if method in BY_AREA else "nearest"), shown.dims)
    attrs = meaning.resampled(variable.attrs, part.frame, steps)
    mask = mask and replace(mask, dims=tuple(names[dim] for dim in mask.dims))
    return part.replaced(Variable(source, frame.dims, attrs, nodata, mask), frame)
