"""Adding the missing levels to an OME-Zarr image or a webknossos layer."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from tilewise.engine.inputs import take_input
from tilewise.engine.options import Options
from tilewise.engine.plans import Job, Plan
from tilewise.engine.stages import run_stages
from tilewise.geometry.boxes import box_size, stops, whole
from tilewise.jobs.downsample.cascade import Cascade
from tilewise.jobs.downsample.reduction import Reduction
from tilewise.jobs.downsample.stages import plan_work
from tilewise.jobs.pyramid.axes import Named, choose_steps
from tilewise.jobs.pyramid.layout import LevelLayouts, level_rows
from tilewise.jobs.pyramid.placing import NewPyramid
from tilewise.storage.formats.pyramids import multiscale, webknossos
from tilewise.storage.outputs.levels import AddedLevels
from tilewise.storage.sources.rearranged import Rearranged
from tilewise.storage.stores.location import Location


def extend(data: Any, method: Any, ignore: Any, levels: int | None, factors: Any, options: Options) -> Job:
    pyramid = None
    if isinstance(data, str | os.PathLike):
        pyramid = multiscale.existing(Location.of(data, options.storage_options))
    if pyramid is None:
        raise ValueError(
            "With no out, pyramid adds levels to the OME-Zarr image or webknossos layer at a path, and this "
            'is not one. Say where to write, as in tw.pyramid(data, "image.ome.zarr").'
        )

    coarsest = take_input(multiscale.dressed(pyramid, len(pyramid.levels) - 1))
    (variable,) = coarsest.variables.values()
    usual = pyramid.method or ("mode" if pyramid.labels else None)
    reduction = Reduction.of(variable, method or usual, ignore)
    array, cells = pyramid.levels[-1].open(complete=len(pyramid.levels) <= pyramid.complete)
    named: Named = dict(zip(pyramid.names, variable.dims, strict=True))
    dataset = webknossos.Dataset.holding(pyramid.location) if pyramid.layout == webknossos.LAYOUT else None
    target, shape = NewPyramid(pyramid, pyramid.location, (cells,), dataset=dataset), stops(cells)
    layouts = LevelLayouts(target, array.dtype, options, named, pyramid.levels[0].open()[0].chunks)
    spatial: Named = {pyramid.names[axis]: variable.dims[axis] for axis in pyramid.spatial}
    steps = choose_steps(pyramid, cells, layouts.chunk, spatial, factors, levels)
    target = target.extended(steps)
    new, boxes = target.pyramid.levels[len(pyramid.levels) :], target.cells[1:]
    details = {"out": pyramid.location, "method": reduction.method}
    if not new:
        return Job(
            partial(Plan, "pyramid", 0, 0, 0, 0, details), partial(multiscale.all_levels, pyramid.location)
        )
    settings = {**reduction.settings, "steps": steps, "source shape": shape}
    options = replace(options, out=pyramid.location)
    request = options.request("pyramid", settings, coarsest.frame)
    output = AddedLevels(pyramid, new, request)
    sinks = [output.sink(v, layouts.describe(b, output)) for v, b in zip(new, boxes, strict=True)]
    source = Rearranged.of(array, range(len(shape)), whole(shape))
    work = plan_work([Cascade(source, cells, tuple(steps), (None, *sinks), reduction)], options, "pyramid")

    def run() -> list[Any]:
        run_stages(work.all_stages, options, output, work.copies.scratch)
        return multiscale.all_levels(pyramid.location)

    rows = level_rows(len(pyramid.levels), boxes, sinks)
    written = sum(map(box_size, boxes)) * array.dtype.itemsize
    return Job(partial(work.plan, "pyramid", written, details | rows), run)
