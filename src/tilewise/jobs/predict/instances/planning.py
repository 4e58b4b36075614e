"""`blend="instances"`: the model runs once over all windows, and then the objects that it found are joined."""

import math
import numbers
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tilewise.engine.copying import Copies
from tilewise.engine.options import Options
from tilewise.engine.plans import Job, Plan
from tilewise.engine.results import Result, earlier_settings
from tilewise.engine.stages import Stage, peak_memory
from tilewise.geometry.boxes import Tiling, ceil_div, whole
from tilewise.jobs.downsample.overviews import overview_stages
from tilewise.jobs.objects.joining import choose_tile, ids_array, joining_stages, widening
from tilewise.jobs.predict.dense.planning import first_outputs
from tilewise.jobs.predict.instances.pieces import Instances, Pack, Packs, SharedNodes, joined, packed
from tilewise.jobs.predict.settings import Settings
from tilewise.jobs.predict.stitching.assembly import (
    Signature,
    require_known_coordinates,
    require_signature,
    with_coordinates,
)
from tilewise.jobs.predict.stitching.geometry import OutputGeometry
from tilewise.jobs.windows.api import Windows
from tilewise.jobs.windows.reading.cutter import Cutter
from tilewise.jobs.windows.reading.feeding import LEAST_THREADED_BATCH, Feeder, Model, reader_in_order
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.jobs.windows.reading.routes import direct_reader
from tilewise.runtime.budget import settle_budget
from tilewise.runtime.receipts import advance
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.sources.base import locations_of
from tilewise.storage.sources.cache import BlockCache

_PACK_CELLS = 2**23
#: Bytes for each cell of a window. A run takes 12, so this is enough if objects are three cells wide on average.
_CELL_BYTES = 4


def instances_job(
    model: Model, windows: Windows, n: int, settings: Settings, min_iou: Any, options: Options
) -> Job:
    _check(settings, min_iou)
    placement, data, earlier = windows._placement, windows._input, earlier_settings(options) or {}
    source, remote = Footprint(data, placement), not options.executor.shares_memory
    probe = direct_reader(source, n, max(options.budget // 2, n * source.window + source.least))
    first, signature = first_outputs(model, windows, probe, n, earlier.get("model output"))
    first = first and (first[0], {key: values.copy() for key, values in first[1].items()})
    geometry = _geometry(signature, settings)
    require_known_coordinates(settings, geometry.dims)
    seen, name = math.prod(geometry.seen), settings.result_name(geometry.key)
    size = earlier.get("windows in a pack") or n * max(min(_PACK_CELLS, options.budget // 64) // seen // n, 1)
    compared = (
        windows._identity() | settings.comparable() | {"model output": signature, "windows in a pack": size}
    )
    compared |= {
        "blend": "instances",
        "min_iou": float(min_iou),
        "dims": geometry.dims,
        "scale": geometry.choices.scale,
    }
    mask = settings.mask
    sources = data.sources + ([mask.source] if mask else [])

    def arrange(dtype: np.dtype, options: Options) -> tuple[Job, Result]:
        array = ids_array(
            geometry.frame(dict(zip(geometry.dims, geometry.shape, strict=True))), settings.dtype or dtype
        )
        attrs = array.attrs | settings.attrs_of(geometry.key, [geometry.key])
        array = replace(array, frame=with_coordinates(array.frame, settings.coords or {}), attrs=attrs)
        request = options.request("predict", compared, data.frame, locations_of(sources))
        result, copies = (
            Result(ResultGroup({name: array}, {}), options, request, labelled=data.labelled, several=False),
            Copies(options),
        )
        held = n * (3 * source.window + 3 * seen * geometry.dtype.itemsize) + 2 * size * seen * _CELL_BYTES
        reader, memory, decodes = reader_in_order(
            source, n, held + (options.budget // 16 if mask else 0), copies
        )
        if not remote and not copies.stages:  # It has the first batch's blocks.
            probe.cache.resize(reader.cache.memory)
            reader = WindowReader(source, probe.cache, reader.ahead)
        threaded = not remote and options.executor.workers > 1 and n * source.window >= LEAST_THREADED_BATCH
        feeder = Feeder(
            model, reader, partial(require_signature, first=signature), first, n, threaded, remote
        )
        packs, sink = Packs(size, result.output.values), result.sinks[name]

        def keep(values: Iterator[tuple[int, Pack] | None]) -> list[Stage]:
            packs.in_memory.update(filter(None, values))
            reader.cache.clear()
            return joining

        # A task holds the runs of all the windows that reach it.
        each = (
            _CELL_BYTES
            * seen
            / math.prod(
                a.cells.stride if (a := geometry.stitched_axes.get(d)) else t
                for d, t in zip(geometry.dims, geometry.tile, strict=True)
            )
        )
        each += 0 if sink.in_storage or sink.array is not None else 5 * array.dtype.itemsize
        fixed = (
            result.overhead
            + 2 * math.prod(sink.shard) * array.dtype.itemsize
            + (size + 4) * seen * _CELL_BYTES
        )
        settle_budget(
            options.memory, max(int((fixed + each * math.prod(sink.shard)) * 4 / 3) + 1, result.at_end)
        )
        tile = choose_tile(geometry.shape, sink.shard, (1,) * len(sink.shard), each, fixed, options)
        tasks, need = (
            Tiling(whole(geometry.shape), tile),
            fixed + int(each * math.prod(map(min, tile, geometry.shape))),
        )
        joining = joining_stages(
            "join objects",
            tasks,
            Instances(geometry, packs, float(min_iou)),
            SharedNodes(),
            1,
            sink,
            need,
            options,
        )
        count, run = (
            ceil_div(len(windows), size),
            _Packing(feeder, geometry, packs, settings, BlockCache(options.budget // 16)),
        )
        stage = Stage(
            "predict",
            range(count),
            run,
            count,
            len(windows),
            "windows",
            memory,
            serial=not remote,
            collect=keep,
        )
        stages = [*copies.stages, stage, *overview_stages(result)]

        def plan() -> Plan:
            rows = {"windows": f"{len(windows):,}", **result.describe(), **copies.rows(decodes)}
            total, peak = (
                sum(s.count or 0 for s in stages) + 2 * len(tasks),
                peak_memory([*stages, *joining], options),
            )
            return Plan("predict", total, None, result.nbytes, max(peak, result.at_end), rows)

        def run_all() -> Any:
            with nullcontext() if remote else model.ready():
                return result.run(stages, copies.scratch)

        return Job(plan, run_all), result

    return (
        widening(arrange, options)
        if settings.dtype is None
        else options.fitting(partial(arrange, settings.dtype))[0]
    )


def _check(settings: Settings, min_iou: Any) -> None:
    placement, dtype = settings.placement, settings.dtype
    if not isinstance(min_iou, numbers.Real) or not 0 <= float(min_iou) <= 1:
        raise ValueError(f"min_iou={min_iou!r} must be from 0 to 1.")
    unused = {
        "finish": settings.finish,
        "fill": settings.fill,
        "anchor": settings.anchor,
        "expand": settings.expand,
    }
    if given := [keyword for keyword, value in unused.items() if value]:
        raise ValueError(
            f'blend="instances" gives ids, and 0 where there is no object. Leave out {given[0]}.'
        )
    if dtype is not None and dtype.kind not in "iu":
        raise TypeError(f'blend="instances" gives ids, which dtype={dtype} cannot hold.')
    axes = zip(placement.dims, placement.grid.axes, placement.spans, strict=True)
    if placement.scattered is None and (
        bare := [d for d, a, span in axes if a.count > 1 and 1 < span <= a.stride]
    ):
        raise ValueError(
            f'blend="instances" joins objects where windows see the same cells, and along {bare} they see none. '
            "Give the windows an overlap or a halo, best as wide as an object."
        )
    if (mask := settings.mask) and any(placement.frame.sizes[dim] != n for dim, n in mask.sizes.items()):
        raise ValueError(
            f'With blend="instances", mask must lie on the source\'s cells, unlike {mask.sizes}.'
        )


def _geometry(signature: Signature, settings: Settings) -> OutputGeometry:
    key, shape, dtype = signature[0]
    if len(signature) > 1 or dtype.kind not in "biu":
        found = ", ".join(str(kind) for _, _, kind in signature)
        raise TypeError(
            f'blend="instances" needs a model that returns one array of integer ids, not {found}.'
        )
    geometry, placement = (
        OutputGeometry(key, shape, dtype, settings, settings.choices(key, [key])),
        settings.placement,
    )
    lacking = [
        a
        for a in geometry.stitched_axes.values()
        if a.coarse and (a.column is None or placement.size[a.column] > 1)
    ]
    if lacking or len(geometry.dims) < 2:
        raise ValueError(
            f'blend="instances" needs an id for each cell of an image, but a window gets {shape}.'
        )
    for dim, n in zip(geometry.dims, geometry.seen, strict=True):
        along = geometry.stitched_axes.get(dim)
        if along and placement.scattered is None and along.cells.count > 1 and 1 < n <= along.cells.stride:
            raise ValueError(
                'blend="instances" needs the halo, which this model crops. Give the windows an overlap.'
            )
    if settings.mask and (
        set(geometry.choices.scale.values()) != {1} or not set(settings.mask.sizes) <= set(geometry.dims)
    ):
        raise ValueError(
            'With blend="instances", mask needs a result with its dimensions, at the source\'s scale.'
        )
    return geometry


@dataclass(frozen=True)
class _Packing:
    """Runs the model over the windows of one pack. `cache` is for a mask."""

    feeder: Feeder
    geometry: OutputGeometry
    packs: Packs
    settings: Settings
    cache: BlockCache

    def __call__(self, number: int) -> tuple[int, Pack] | None:
        first = number * self.packs.size
        windows = np.arange(first, min(first + self.packs.size, len(self.feeder.placement)))
        if self.packs.is_done(number):
            advance(len(windows))
            return None
        parts = []
        with self.feeder.cutter() as cutter:
            for index, outputs in self.feeder.outputs(iter([windows]), cutter):
                values = outputs[self.geometry.key].reshape(len(index), *self.geometry.seen)
                parts.append(packed(values if self.settings.mask is None else values * self._mask(index)))
                advance(len(index))
        return self.packs.put(number, joined(parts))

    def _mask(self, index: np.ndarray) -> np.ndarray:
        mask, geometry, placement = self.settings.mask, self.geometry, self.feeder.placement
        assert mask is not None
        axes = [geometry.dims.index(dim) for dim in placement.dims]
        columns = [placement.dims.index(dim) if dim in placement.dims else -1 for dim in mask.dims]
        cutter = Cutter(mask.source, columns, [geometry.seen[axis] for axis in axes], cache=self.cache)
        cut = cutter.cut(placement.origins(index) - [geometry.margins[axis] for axis in axes])
        return np.stack([mask.arranged(window, geometry.dims) for window in cut])
