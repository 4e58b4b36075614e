"""`tw.predict`: a model over windows, stitched."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from tilewise.engine.options import Options, Shared
from tilewise.engine.plans import Job, Plan, job
from tilewise.engine.results import Result, earlier_settings
from tilewise.engine.stages import Stage, peak_memory
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.predict.assembly import Signature, StitchedOutput, signature_of, stitched_outputs
from tilewise.jobs.predict.budget import Schedule, schedule
from tilewise.jobs.predict.canvas import PIECE
from tilewise.jobs.predict.settings import Settings
from tilewise.jobs.predict.worker import Model, Worker, blaming
from tilewise.jobs.windows.api import Windows, require_windows
from tilewise.jobs.windows.reader import Footprint, WindowReader
from tilewise.models.choosing import as_runner
from tilewise.models.runner import Outputs
from tilewise.runtime.budget import whole_number
from tilewise.storage.formats import geotiff
from tilewise.storage.formats.known import file_format
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.sources.base import locations_of

# Handing a smaller batch from one thread to another costs more than cutting it.
_LEAST_THREADED_BATCH = 2**19


@job
def predict(
    model: Callable[[Any], Any],
    windows: Windows,
    *,
    batch_size: int = 32,
    prepare: Callable[[Batch], Any] | None = None,
    device: Any = None,
    dims: Any = None,
    scale: Any = 1,
    anchor: Any = None,
    expand: bool = False,
    blend: Any = None,
    finish: Any = None,
    mask: Any = None,
    fill: Any = None,
    dtype: Any = None,
    name: str = "prediction",
    **shared: Unpack[Shared],
) -> Any:
    """Run a model over windows, and put its outputs back on the source's coordinates.

    Each batch goes: `prepare`, `model`, blend, `finish`, `mask`, `dtype`. A windowed dimension that the output
    has is stitched at full size; one that it lacks gets one cell per window. Where the model returns a dict or
    a tuple, `dims`, `scale`, `blend` and `finish` may be dicts by output.

    Args:
        model: A function of `batch.data`, or a `torch.nn.Module`, which gets tensors of its own float type.
        windows: From `tw.windows`.
        batch_size: Windows in a batch.
        prepare: Turns a `Batch` into the model's input.
        device: For a `torch.nn.Module`. Default: where its parameters are.
        dims: Names of the output's axes after the batch axis. Default: found by their lengths.
        scale: OutputGeometry cells for each source cell, such as 2 or 1/16; or a dict by dimension.
        anchor: By dimension, "first", "last" or "next": where a window's one cell is stamped, instead of at
            its centre.
        expand: Repeat a value per window over the window's cells.
        blend: "mean", "hann" (default for floats), "gaussian", "max" or "nearest" (default for integers,
            booleans and `expand`).
        finish: "argmax", or a cell-wise function of a blended block, whose axes are the result's.
        mask: A boolean array. The result has `fill` where it is false.
        fill: Also for cells that no window reaches. Default: NaN for floats, else 0.
        dtype: Of the result. Integers round half to even; a value that does not fit is an error.
        name: Of the result.
        **shared: `out`, `storage_options`, `chunks`, `shards`, `compression`, `zarr_format`, `if_exists`, `tag`,
            `executor`, `workers`, `memory` and `progress`.

    Returns:
        xarray for an xarray source, a path or `out`; otherwise NumPy. Several outputs give a `Dataset` or a dict.
    """
    options, placement = Options.of(shared), require_windows(windows)._placement
    settings = Settings(placement, dims, scale, anchor, expand, blend, finish, mask, fill, dtype, name)
    if prepare is not None and not callable(prepare):
        raise TypeError(f"prepare must be a function of a Batch, not {prepare!r}.")
    batch_size = min(whole_number("batch_size", batch_size), max(len(windows), 1))
    return _plan(Model(as_runner(model, device), prepare), windows, batch_size, settings, options)


def _plan(model: Model, windows: Windows, batch_size: int, settings: Settings, options: Options) -> Job:
    data, remote = windows._input, not options.executor.shares_memory
    footprint = Footprint(data, windows._placement)
    batch = batch_size * footprint.window
    # A budget that is too small is refused below, once the output's size tells the least that works.
    memory = options.memory and max(options.memory // 2, batch + footprint.least)
    reader = WindowReader.within(footprint, batch_size, memory)
    if "model output" in (earlier := earlier_settings(options) or {}):
        first = None
        signature = [(key, tuple(shape), np.dtype(kind)) for key, shape, kind in earlier["model output"]]
    else:
        first, signature = _first_outputs(model, windows, reader, batch_size)
    stitched = stitched_outputs(settings, signature, first)
    to_geotiff = options.out is not None and file_format(options.out) is geotiff
    for output in stitched:
        output.geometry.check_spacing(to_geotiff, stacklevel=4)
    group = ResultGroup({output.name: output.array() for output in stitched}, {})
    compared = data.geometry() | {"model output": signature}
    compared |= windows._placement.settings() | _comparable(settings, stitched)
    sources = data.sources + ([settings.mask.source] if settings.mask else [])
    outputs = batch_size * sum(math.prod(shape) * kind.itemsize for _, shape, kind in signature)
    # Batches being cut, in use and prepared; outputs from planning, in use, and being converted.
    fixed = 3 * batch + (3 + model.runner.ahead + remote) * outputs + min(PIECE, 8 * outputs)

    def arrange(options: Options) -> tuple[Result, Schedule]:
        request = options.request("predict", compared, data.frame, locations_of(sources))
        result = Result(group, options, request, labelled=data.labelled, several=signature[0][0] is not None)
        return result, schedule(stitched, result, footprint, batch_size, fixed)

    result, plan = options.fitting(arrange)
    reader.cache.resize(plan.cache)
    worker = Worker(
        model,
        WindowReader(footprint, reader.cache, plan.ahead),
        stitched,
        result.sinks,
        signature,
        first=first if len(windows) else None,
        batch_size=batch_size,
        threaded=not remote and options.executor.workers > 1 and batch >= _LEAST_THREADED_BATCH,
        remote=remote,
    )
    computed = len(windows) if plan.merged else sum(grid.computed() for grid in plan.groups)
    stage = Stage(
        "predict", plan.tasks(), worker, plan.count, computed, "windows", plan.memory, serial=not remote
    )

    def run() -> Any:
        with nullcontext() if remote else model.runner.ready():
            return result.run([stage])

    again = computed - len(windows)
    share = again / max(len(windows), 1)
    details = {"windows": f"{len(windows):,}, and {again:,} ({share:.1%}) computed again at task borders"}
    read, peak = plan.groups[0].bytes_read(footprint), max(peak_memory([stage], options), result.at_end)
    return Job(Plan("predict", plan.count, read, result.nbytes, peak, details | result.describe()), run)


def _first_outputs(model: Model, windows: Windows, reader: WindowReader, n: int) -> tuple[Outputs, Signature]:
    """The first batch's outputs, which show the result's shape. With no windows, one of zeros does."""
    placement = windows._placement
    if len(windows):
        batch = reader.start(range(n)).finish()
    else:
        somewhere = replace(placement, kept=None, scattered=np.zeros((1, len(placement.dims)), np.int64))
        batch = Batch(reader.zeros(), range(1), somewhere)
    with model.runner.ready():
        outputs = {key: values.copy() for key, values in model.start(batch)().items()}
    with blaming("the model", batch._placement, batch.index):
        return outputs, signature_of(outputs, len(batch))


def _comparable(settings: Settings, stitched: list[StitchedOutput]) -> dict[str, Any]:
    own = settings.comparable()
    for output in stitched:
        which = "" if output.geometry.key is None else f" of {output.name}"
        own |= {keyword + which: value for keyword, value in output.comparable().items()}
    return own
