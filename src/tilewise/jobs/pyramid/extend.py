"""Adding the missing levels to an OME-Zarr image or a webknossos layer."""

import os
from functools import partial
from typing import Any

from tilewise.engine.inputs import take_input
from tilewise.engine.options import Options
from tilewise.engine.plans import Job, Plan
from tilewise.engine.stages import run_stages
from tilewise.geometry.boxes import box_size, shrink, stops, whole
from tilewise.jobs.downsample.cascade import Cascade, plan_work
from tilewise.jobs.downsample.reduction import Reduction
from tilewise.jobs.pyramid.axes import Named, choose_steps
from tilewise.jobs.pyramid.layout import LevelLayouts, level_rows
from tilewise.storage.formats.pyramids import multiscale, ome, webknossos
from tilewise.storage.outputs.levels import AddedLevels
from tilewise.storage.sources.rearranged import Rearranged
from tilewise.storage.stores.location import Location


def extend(data: Any, method: Any, ignore: Any, levels: int | None, factors: Any, options: Options) -> Job:
    found = None
    if isinstance(data, str | os.PathLike):
        found = multiscale.existing(Location.of(data, options.storage_options))
    if found is None:
        raise ValueError(
            "With no out, pyramid adds levels to the OME-Zarr image or webknossos layer at a path, and this "
            'is not one. Say where to write, as in tw.pyramid(data, "image.ome.zarr").'
        )
    pyramid, last = found, found.levels[-1]
    (variable,) = take_input(multiscale.dressed(pyramid, len(pyramid.levels) - 1)).variables.values()
    usual = pyramid.method or ("mode" if pyramid.labels else None)
    reduction = Reduction.of(variable, method or usual, ignore)
    array, cells = last.open(complete=len(pyramid.levels) <= pyramid.complete)
    named: Named = dict(zip(pyramid.names, variable.dims, strict=True))
    shape = stops(cells)
    layouts = LevelLayouts(pyramid, shape, array.dtype, options, named, pyramid.levels[0].open()[0].chunks)
    count = None if levels is None else max(levels - len(pyramid.levels), 0)
    spatial: Named = {pyramid.names[axis]: variable.dims[axis] for axis in pyramid.spatial}
    steps = choose_steps(pyramid.axes, last, cells, layouts.chunk, spatial, factors, count)

    dataset = webknossos.Dataset.holding(pyramid.location) if pyramid.layout == webknossos.LAYOUT else None
    every, boxes = list(pyramid.levels), [cells]
    for step in steps:
        if dataset is None:
            place = ome.next_location(pyramid.location, every)
        else:
            place = dataset.next_location(pyramid, every[-1], step)
        every.append(every[-1].coarser(place, step))
        boxes.append(shrink(boxes[-1], step))
    new = every[len(pyramid.levels) :]
    details = {"out": pyramid.location, "method": reduction.method}
    if not new:
        return Job(Plan("pyramid", 0, 0, 0, 0, details), partial(multiscale.all_levels, pyramid.location))
    request = options.request("pyramid", {**reduction.settings, "steps": steps, "source shape": shape})
    output = AddedLevels(pyramid, new, request)
    sinks = [
        output.sink(v, layouts.describe(box, output.shard_bytes))
        for v, box in zip(new, boxes[1:], strict=True)
    ]
    source = Rearranged.of(array, range(len(shape)), whole(shape))
    work = plan_work([Cascade(source, cells, tuple(steps), (None, *sinks), reduction)], options, "pyramid")

    def run() -> list[Any]:
        run_stages(work.stages, options, output)
        return multiscale.all_levels(pyramid.location)

    rows = level_rows(len(pyramid.levels), boxes[1:], sinks)
    written = sum(map(box_size, boxes[1:])) * array.dtype.itemsize
    return Job(work.plan("pyramid", options, written, details | rows), run)
