"""`tw.predict`: a model over windows, stitched."""

from collections.abc import Callable
from typing import Any, Unpack

from tilewise.engine.options import OF_ARRAYS, Options, SharedByArrays
from tilewise.engine.plans import job
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.predict.instances import instances_job
from tilewise.jobs.predict.planning import Prediction
from tilewise.jobs.predict.settings import Settings, mask_by_name
from tilewise.jobs.windows.api import Windows, require_windows
from tilewise.jobs.windows.feeding import Model
from tilewise.models.choosing import as_runner
from tilewise.runtime.budget import whole_number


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
    min_iou: float = 0.5,
    **shared: Unpack[SharedByArrays],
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
        scale: Output cells for each source cell, such as 2 or 1/16; or a dict by dimension.
        anchor: By dimension, "first", "last" or "next": where a window's one cell is stamped, instead of at
            its centre.
        expand: Repeat a value per window over the window's cells.
        blend: "mean", "hann" (default for floats), "gaussian", "max" or "nearest" (default for integers,
            booleans and `expand`). "instances" is for a model that gives objects ids which hold within a window: they
            are joined across windows, and numbered from 1 in C order of their first cells.
        finish: "argmax", or a cell-wise function of a blended block, whose axes are the result's.
        mask: A boolean array. The result has `fill` where it is false.
        fill: Also for cells that no window reaches. Default: NaN for floats, else 0.
        dtype: Of the result. Integers round half to even; a value that does not fit is an error.
        name: Of the result.
        min_iou: For "instances": two pieces are one object if their intersection over union, in the cells that both
            windows see, is above this.
        **shared: `out`, `storage_options`, `chunks`, `shards`, `compression`, `zarr_format`, `if_exists`, `tag`,
            `executor`, `workers`, `memory`, `scratch`, `overviews`, `colormap` and `progress`.

    Returns:
        xarray for an xarray source, a path or `out`; otherwise NumPy. Several outputs give a `Dataset` or a dict.
    """
    options, placement = Options.of(shared, OF_ARRAYS), require_windows(windows)._placement
    mask = mask_by_name(mask, windows)
    settings = Settings(placement, dims, scale, anchor, expand, blend, finish, mask, fill, dtype, name)
    if prepare is not None and not callable(prepare):
        raise TypeError(f"prepare must be a function of a Batch, not {prepare!r}.")
    batch_size = min(whole_number("batch_size", batch_size), max(len(windows), 1))
    fed = Model(as_runner(model, device), prepare)
    if isinstance(blend, str) and blend == "instances":
        return instances_job(fed, windows, batch_size, settings, min_iou, options)
    return Prediction(fed, windows, batch_size, settings, options).job()
