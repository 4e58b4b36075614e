"""Adding the missing levels to an OME-Zarr image or a webknossos layer."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tilewise.engine.inputs import take_input
from tilewise.engine.options import Options
from tilewise.engine.stages import Job, Plan, run_stages
from tilewise.geometry.boxes import box_size, whole
from tilewise.geometry.levels import shrink
from tilewise.jobs.downsample.cascade import Cascade, plan_work
from tilewise.jobs.downsample.reduction import Reduction
from tilewise.jobs.pyramid.axes import Named, choose_steps
from tilewise.jobs.pyramid.layout import LevelLayouts, level_rows
from tilewise.storage.formats.pyramids import multiscale, ome, webknossos
from tilewise.storage.formats.pyramids.levels import Level, Multiscale
from tilewise.storage.formats.zarr import documents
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
    reduction = Reduction.of(
        variable, method or pyramid.method or ("mode" if pyramid.labels else None), ignore
    )
    array, cells = last.open(complete=len(pyramid.levels) <= pyramid.complete)
    named: Named = dict(zip(pyramid.names, variable.dims, strict=True))
    stops = tuple(span.stop for span in cells)
    layouts = LevelLayouts(pyramid, stops, array.dtype, options, named, pyramid.levels[0].open()[0].chunks)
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
    if new and pyramid.location.url.startswith(("http://", "https://")):
        raise ValueError(f"{pyramid.location} can only be read. Give an out to write a new pyramid to.")
    settings = options.settings("pyramid", {**reduction.settings, "steps": steps, "source shape": stops})
    output = AddedLevels(pyramid, [v.location for v in new], options.if_exists, settings, options.shard_bytes)
    sinks = [
        output.sink(level.location, layouts.describe(tuple(span.stop for span in box), output.shard_bytes))
        for level, box in zip(new, boxes[1:], strict=True)
    ]
    source = Rearranged.of(array, range(len(stops)), whole(stops))
    cascades = [Cascade(source, cells, tuple(steps), (None, *sinks), reduction)] if new else []
    work = plan_work(cascades, options, "pyramid")

    def run() -> list[Any]:
        if new:
            run_stages(work.stages, options, output.writing(partial(_announce, pyramid, new)))
        return multiscale.all_levels(pyramid.location)

    details = {"out": pyramid.location, "method": reduction.method}
    rows = level_rows(len(pyramid.levels), boxes[1:], sinks)
    written = sum(map(box_size, boxes[1:])) * array.dtype.itemsize
    return Job(Plan("pyramid", work.tasks, work.bytes_read, written, work.memory, details | rows), run)


def _announce(pyramid: Multiscale, new: Sequence[Level], arrays: Mapping[str, Any]) -> None:
    """The list that readers go by changes last. A webknossos layer often has an OME list as well."""
    changed = dict(arrays)
    if (image := ome.read(pyramid.location)) is not None:
        listed = {level.location for level in image.levels}
        if pyramid.layout == ome.LAYOUT:
            changed |= ome.with_levels(image, new)
        elif image.names == pyramid.names:
            changed |= ome.with_levels(image, [level for level in new if level.location not in listed])
    documents.publish(pyramid.location, changed)
    if pyramid.layout == webknossos.LAYOUT:
        webknossos.update(pyramid.location.parent, lambda dataset: dataset.with_levels(pyramid, new))
