"""`tw.downsample`."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr

from tilewise.coords.frame import Frame
from tilewise.coords.regrid import Move, bare, regrid
from tilewise.engine.arguments import extents, one_of
from tilewise.engine.inputs import take_input
from tilewise.engine.options import Options, Shared
from tilewise.engine.plans import Job, job
from tilewise.engine.results import Result
from tilewise.geometry.boxes import whole
from tilewise.jobs.downsample.cascade import Cascade
from tilewise.jobs.downsample.reduction import Reduction, check_block
from tilewise.jobs.downsample.stages import plan_work
from tilewise.kernels.reduce import METHODS
from tilewise.storage.formats.zarr.groups import ResultArray, ResultGroup
from tilewise.storage.sources.base import locations_of

#: Attributes that describe the old cells, or that the result gets anew.
_STALE = ("actual_range", "coordinates", "grid_mapping")


@job
def downsample(
    data: Any, factor: Any, *, method: str | None = None, ignore: Any = "nodata", **shared: Unpack[Shared]
) -> Any:
    """Shrink an array by whole factors, reducing each block of cells to one.

    The shape is rounded up, and a block at the edge uses only the cells that exist. The dtype is kept, and
    coordinates move to the centres of the blocks.

    Args:
        data: A path, an xarray object, or a NumPy, zarr, dask, h5py or tensorstore array.
        factor: A dict by dimension, a tuple for the last axes, or one number for the spatial dimensions.
        method: `"mean"`, `"median"`, `"mode"`, `"min"`, `"max"`, or `"nearest"` (a block's first cell).
            Floats default to `"mean"`. Integers and booleans must name one, since they may be labels.
            Mode ties go to the smallest value, and integer means and medians round half to even.
        ignore: A value to leave out, as NaN always is. `"nodata"` is the one that the source declares, and
            None is none. A block with nothing left gives this value, or NaN if there is none.
        **shared: `out`, `memory`, `workers` and the other keywords that every job takes.

    Returns:
        xarray for xarray input, a path or `out`; otherwise NumPy.
    """
    options = Options.of(shared)
    given = take_input(data, options.storage_options)
    factors = extents("factor", factor, given.frame)
    if method is not None:
        one_of("method", method, METHODS)
    moves = {dim: Move.blocks(given.frame.sizes[dim], f) for dim, f in factors.items() if f > 1}
    arrays, cascades = {}, {}
    for name, variable in given.variables.items():
        source = variable.source
        check_block([factors.get(dim, 1) for dim in variable.dims], source.shape)
        key = "data" if name is None and options.out is not None else name
        if given.several and not moves.keys() & set(variable.dims):
            reduction = Reduction("nearest")
        else:
            what = f"Variable {name!r}" if given.several else "The data"
            reduction = Reduction.of(variable, method, ignore, what)
        attrs = {key: value for key, value in variable.attrs.items() if key not in _STALE}
        frame = _coarsened(given.frame, variable.dims, moves)
        arrays[key] = ResultArray(frame, source.dtype, attrs, variable.held_nodata, like=source.array)
        step = tuple(min(factors.get(dim, 1), max(given.frame.sizes[dim], 1)) for dim in variable.dims)
        cascades[key] = Cascade(source, whole(source.shape), (step,), (), reduction)
    group = ResultGroup(arrays, given.attrs)
    reductions = [cascade.reduction.settings for cascade in cascades.values()]
    settings = {"factor": factors, "reduction": reductions, **given.geometry()}

    def arrange(options: Options) -> Job:
        request = options.request("downsample", settings, given.frame, locations_of(given.sources))
        result = Result(group, options, request, labelled=given.labelled, several=given.several)
        filling = [replace(cascade, sinks=(None, result.sinks[key])) for key, cascade in cascades.items()]
        work = plan_work(filling, options, "downsample", result.at_end)
        details = {"factor": factors, "method": method or "mean", **result.describe()}
        plan = partial(work.plan, "downsample", result.nbytes, details, result.at_end)
        return Job(plan, partial(result.run, work.all_stages, work.copies.scratch))

    return options.fitting(arrange)


def _coarsened(frame: Frame, dims: tuple[Hashable, ...], moves: Mapping[Hashable, Move]) -> Frame:
    """`regrid`, which also keeps such coordinates as the 2-D latitude and longitude of a projected grid."""
    coarse = regrid(frame, dims, moves)
    lost = {name: v for name, v in frame.only(dims).coords.items() if name not in coarse.coords}
    others = {n: _at_centres(n, v, frame, moves) for n, v in lost.items() if v.dtype.kind == "f" and v.size}
    return replace(coarse, coords=coarse.coords | others)


def _at_centres(
    name: Hashable, coord: xr.Variable, frame: Frame, moves: Mapping[Hashable, Move]
) -> xr.Variable:
    values = coord.values
    longitude = str(name).lower() in ("lon", "longitude") or str(coord.attrs.get("units")) == "degrees_east"
    for axis, dim in enumerate(coord.dims):
        if dim in moves and coord.shape[axis] > 1:
            index = frame.index(dim)
            positions = moves[dim].positions_along(None if index is None else index.values)
            cells = np.minimum(positions.astype(int), coord.shape[axis] - 2)
            low = values.take(cells, axis)
            rise = values.take(cells + 1, axis) - low
            if longitude:  # The short way round.
                rise = rise - 360 * np.round(rise / 360)
            values = low + rise * (positions - cells).reshape(-1, *[1] * (coord.ndim - axis - 1))
    return bare(xr.Variable(coord.dims, values, coord.attrs))
