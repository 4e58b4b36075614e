"""Planning a prediction: learn the model's output from one batch, then choose tasks and what they read."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewise.engine.copying import MOST_DECODES, Copies, can_copy
from tilewise.engine.options import Options
from tilewise.engine.plans import Job, Plan
from tilewise.engine.results import Result, earlier_settings
from tilewise.engine.stages import Stage, filled, peak_memory
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.downsample.overviews import overview_stages
from tilewise.jobs.predict.dense.hints import warn_of_instances
from tilewise.jobs.predict.dense.schedule import Scheduler
from tilewise.jobs.predict.dense.sparse import leave_out_empty_shards
from tilewise.jobs.predict.dense.worker import Worker
from tilewise.jobs.predict.settings import Settings
from tilewise.jobs.predict.stitching.assembly import (
    Signature,
    StitchedOutput,
    require_signature,
    signature_of,
    stitched_outputs,
)
from tilewise.jobs.predict.stitching.canvas import PIECE
from tilewise.jobs.windows.api import Windows
from tilewise.jobs.windows.layout.masks import Mask
from tilewise.jobs.windows.layout.named_masks import Somewhere
from tilewise.jobs.windows.reading.decodes import covered_share, first_share, worst
from tilewise.jobs.windows.reading.feeding import LEAST_THREADED_BATCH, Feeder, First, Model, blaming
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.jobs.windows.reading.routes import as_if_copied, copyable, direct_reader, heavy, rerouted
from tilewise.runtime.budget import require_fits
from tilewise.storage.formats.known import file_format
from tilewise.storage.formats.rasters import geotiff
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.sources.base import locations_of
from tilewise.storage.sources.cache import BlockCache, Cached
from tilewise.storage.sources.raw import RawArray

#: What the first batch may decode before the job decodes it again: this share of a source, or this many bytes.
_MOST_FOR_PLANNING, _FREE_FOR_PLANNING = 0.1, 2**20
_LEAST_SHARD_FOR_CHUNKS = 2**20


class Prediction:
    def __init__(
        self,
        model: Model,
        windows: Windows,
        batch_size: int,
        settings: Settings,
        options: Options,
        known: Any = None,
    ) -> None:
        """`known` is the signature of the model's outputs, if another scene has shown it."""
        self._model, self._windows, self._batch_size = model, windows, batch_size
        self._settings, self._options = settings, options
        self._mask_cache, self._mask_bytes = BlockCache(0), 0
        self._source, self._cache = Footprint(windows._input, windows._placement), BlockCache(0)
        if (mask := settings.mask) and isinstance(mask.source, Somewhere):
            blocks = {
                self._source.variables[name].source: block for name, block in self._source.blocks.items()
            }
            local = options.executor.shares_memory
            settings.mask = replace(
                mask, source=mask.source.through(self._cache if local else self._mask_cache, blocks)
            )
            self._mask_bytes = 0 if local else self._source.lazy_bytes
        elif mask and can_copy(mask.source):
            settings.mask = replace(mask, source=Cached(mask.source, self._mask_cache))
            self._mask_bytes = math.prod(mask.source.shape) + mask.source.overhead * mask.source.chunk_bytes
        self._needed = settings.mask if settings.masks_invalid else None
        self._batch = batch_size * self._source.window
        require_fits(self._batch, f"A batch of {batch_size} windows", "Use a smaller batch_size.")
        self._recorded = (earlier_settings(options) or {}).get("model output") or known
        #: Of the model's outputs, once planning has seen them.
        self.signature = self._recorded

    def job(self) -> Job:
        copies = Copies(self._options)
        if (copy := self._copy_first(copies)) is None:
            return self._planned(self._source, copies)

        def run() -> Any:
            with filled(copies.stages, self._options, copies.scratch):
                try:
                    planned = self._planned(copy, copies, first_from=copy)
                except BaseException:  # There is no output yet, so there is nothing to resume.
                    copies.scratch.location.remove()
                    raise
                return planned.run()

        return Job(lambda: self._planned(copy, copies).plan(), run)

    def _copy_first(self, copies: Copies) -> Footprint | None:
        """Planning runs the first batch. If that alone decodes much of the source, it too must come from the copy."""
        source, budget = self._source, self._options.budget
        if self._recorded or not len(self._windows) or not (names := copyable(source)):
            return None
        least = 4 * self._batch + as_if_copied(source, heavy(source, self._options)).least
        if budget < 1.25 * least:  # The budget is about to be refused, so nothing is worth copying.
            return None
        # Reckon on outputs as large as the inputs, and on half of the rest for the cache.
        cache = (budget - 8 * self._batch - 2 * source.least) // 4
        if source.everything <= cache and self._options.executor.shares_memory:
            return None
        decoded = {name: first_share(source, name, self._batch_size) * source.size(name) for name in names}
        if all(decoded[n] <= max(_MOST_FOR_PLANNING * source.size(n), _FREE_FOR_PLANNING) for n in names):
            return None
        # Once the copies are being read no other can be added, so every variable gets one.
        too_large = heavy(source, self._options) if 2 * source.least > budget else []
        return rerouted(source, dict.fromkeys(source.blocks, 2.0), too_large, copies, max(cache, budget // 8))

    def _planned(self, source: Footprint, copies: Copies, first_from: Footprint | None = None) -> Job:
        """With `first_from`, the copies are already made."""
        model, windows, options, data = self._model, self._windows, self._options, self._windows._input
        remote, probed = not options.executor.shares_memory, first_from or self._source
        # A budget that is too small is refused below, once the output's size tells the least that works.
        memory = max(options.budget // 2, self._batch + probed.least)
        probe = direct_reader(probed, self._batch_size, memory, windows._placement)
        self._cache.resize(probe.cache.memory)
        self._mask_cache.resize(probe.cache.memory // 2)
        probe = WindowReader(probed, self._cache, probe.ahead, windows._placement)
        first, signature = first_outputs(
            model, windows, probe, self._batch_size, self._recorded, self._needed
        )
        self.signature = signature
        stitched = stitched_outputs(self._settings, signature, first and first[1])
        to_geotiff = options.out is not None and file_format(options.out) is geotiff
        for output in stitched:
            output.geometry.check_spacing(to_geotiff)
            if first is not None and len(windows) > 1:
                warn_of_instances(output.geometry, first[1][output.geometry.key])
        result, scheduler, budget = options.fitting(partial(self._arrange, stitched, signature))
        too_large = heavy(source, options) if scheduler.least(source) > budget else []
        plan = scheduler.schedule(source, budget)
        if worst(plan.decodes) > MOST_DECODES and options.out is not None and not result.output.resuming:
            # Lower shards make lower strips, and so leave room for wider tasks.
            lower = replace(
                result.options, shard_bytes=max(result.options.shard_bytes // 4, _LEAST_SHARD_FOR_CHUNKS)
            )
            if lower.shard_bytes < result.options.shard_bytes:
                other, narrow, _ = self._arrange(stitched, signature, lower)
                if worst((lower_plan := narrow.schedule(source, budget)).decodes) <= MOST_DECODES:
                    result, plan = other, lower_plan
        decodes = plan.decodes
        if not copies.stages and (route := rerouted(source, decodes, too_large, copies, plan.cache)):
            source, plan = route, scheduler.schedule(route, budget)
        if copies.stages:
            decodes = {
                name: plan.decodes.get(name, 1.0) if name in copyable(source) else 1.0 for name in decodes
            }
        if source is not probed or remote:
            probe.cache.clear()
        probe.cache.resize(plan.cache)
        self._mask_cache.resize(plan.mask_cache)
        once = plan.merged and not remote  # The one task takes the first outputs before it calls the model.
        if first is not None and not once:
            first = first[0], {key: values.copy() for key, values in first[1].items()}
        feeder = Feeder(
            model,
            WindowReader(source, probe.cache, plan.ahead, windows._placement),
            partial(require_signature, first=signature),
            first=first,
            batch_size=self._batch_size,
            threaded=not remote and options.executor.workers > 1 and self._batch >= LEAST_THREADED_BATCH,
            remote=remote,
            once=once,
        )
        worker = Worker(feeder, stitched, result.sinks, self._needed)
        computed = len(windows) if plan.merged else sum(grid.computed() for grid in plan.groups)
        stage = Stage(
            "predict", plan.tasks(), worker, plan.count, computed, "windows", plan.memory, serial=not remote
        )
        own = [stage, *overview_stages(result)]
        stages = [*copies.stages, *own]

        def run() -> Any:
            with nullcontext() if remote else model.ready():
                return result.run(own) if first_from else result.run(stages, copies.scratch)

        def describe() -> Plan:
            again = computed - len(windows)
            repeated = f"{again:,} ({again / max(len(windows), 1):.1%}) computed again at task borders"
            sizes = {name: self._source.size(name) for name in data.variables}
            decoded = sum(size * decodes.get(name, 1.0) for name, size in sizes.items())
            rows = {"windows": f"{len(windows):,}, and {repeated}", **result.describe()}
            rows |= copies.rows(decoded / max(sum(sizes.values()), 1))
            read = None
            if windows._placement.full:
                from_copies = [
                    name for name in source.blocks if isinstance(source.variables[name].source, RawArray)
                ]
                read = round(
                    decoded * covered_share(self._source)
                    + sum(sizes[n] * plan.decodes[n] for n in from_copies)
                )
            tasks, peak = (
                sum(stage.count or 0 for stage in stages),
                max(peak_memory(stages, options), result.at_end),
            )
            return Plan("predict", tasks, read, result.nbytes, peak, rows)

        return Job(describe, run)

    def _arrange(
        self, stitched: list[StitchedOutput], signature: Signature, options: Options
    ) -> tuple[Result, Scheduler, int]:
        """The result with the default shards of `options`, what cuts it into tasks, and the budget."""
        data, settings, remote = self._windows._input, self._settings, not options.executor.shares_memory
        compared = data.geometry() | {"model output": signature} | self._model.settings()
        compared |= self._windows._placement.settings() | _comparable(settings, stitched)
        sources = data.sources + ([settings.mask.source] if settings.mask else [])
        request = options.request("predict", compared, data.frame, locations_of(sources))
        group = ResultGroup({output.name: output.array() for output in stitched}, {})
        result = Result(group, options, request, labelled=data.labelled, several=signature[0][0] is not None)
        only = leave_out_empty_shards(stitched, result)
        overview_stages(
            result
        )  # It refuses shards that its budget cannot hold, while smaller ones can be tried.
        outputs = self._batch_size * sum(math.prod(shape) * kind.itemsize for _, shape, kind in signature)
        # Batches being cut, in use and prepared; outputs from planning, in use, and being converted.
        held = 3 * self._batch + (3 + self._model.runner.ahead + remote) * outputs + min(PIECE, 8 * outputs)
        held += self._model.spare * (self._batch + outputs)
        scheduler = Scheduler(stitched, result, self._batch_size, held, self._mask_bytes, only)
        return result, scheduler, scheduler.budget(as_if_copied(self._source, heavy(self._source, options)))


def first_outputs(
    model: Model, windows: Windows, reader: WindowReader, n: int, recorded: Any, needed: Mask | None = None
) -> tuple[First | None, Signature]:
    """The first batch's outputs, which show the result's shape. With no windows, one of zeros does.

    The model may use their memory again at its next call. A run that is resumed has `recorded` their signature, and
    needs none.
    """
    if recorded:
        return None, [(key, tuple(shape), np.dtype(kind)) for key, shape, kind in recorded]
    placement, index = windows._placement, np.arange(min(n, len(windows)) if needed is None else 0)
    for first in range(0, len(windows) if needed else 0, n):
        assert needed is not None
        some = np.arange(first, min(first + n, len(windows)))
        if len(index := np.append(index, some[needed.has_any(placement, some)])[:n]) == n:
            break
    if len(index):
        batch = reader.start(index if needed else range(n)).finish()
    else:
        somewhere = replace(placement, kept=None, scattered=np.zeros((1, len(placement.dims)), np.int64))
        batch = Batch(reader.zeros(), range(1), somewhere)
    with model.ready():
        outputs = model.start(batch)()
    with blaming("the model", batch._placement, batch.index):
        return (index, outputs), signature_of(outputs, len(batch))


def _comparable(settings: Settings, stitched: list[StitchedOutput]) -> dict[str, Any]:
    own = settings.comparable()
    for output in stitched:
        which = "" if output.geometry.key is None else f" of {output.name}"
        own |= {keyword + which: value for keyword, value in output.comparable().items()}
    return own
