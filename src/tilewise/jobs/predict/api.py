"""`tw.predict`: a model over windows, stitched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from tilewise.engine.options import OF_ARRAYS, Options, SharedByArrays
from tilewise.engine.plans import Job, job
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.predict.archive import archive_job
from tilewise.jobs.predict.dense.planning import Prediction
from tilewise.jobs.predict.flips import Mirroring
from tilewise.jobs.predict.instances.planning import instances_job
from tilewise.jobs.predict.settings import Settings, asks_for_valid, mask_by_name
from tilewise.jobs.windows.api import Windows, for_each_scene, require_windows
from tilewise.jobs.windows.reading.feeding import Model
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
    flips: Any = None,
    attrs: Mapping[Any, Any] | None = None,
    coords: Mapping[Any, Any] | None = None,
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
        mask: A boolean array, or the name of a member; for many scenes, a list. The result has `fill` where it is
            false. With "valid", that is where every band is nodata, and windows with no valid cell are skipped.
        fill: Also for cells that no window reaches. Default: NaN for floats, else 0, or with `mask="valid"` the
            largest integer of the type.
        dtype: Of the result. Integers round half to even; a value that does not fit is an error.
        name: Of the result.
        min_iou: For "instances": two pieces are one object if their intersection over union, in the cells that both
            windows see, is above this.
        flips: Dimensions such as `["y", "x"]`. The result is the mean over every combination of those mirrorings.
        attrs: For the result, such as its units, or `{"names": {1: "water"}}`.
        coords: For the result, such as the names along its classes, or lead times.
        **shared: `out`, `storage_options`, `chunks`, `shards`, `compression`, `zarr_format`, `if_exists`, `tag`,
            `executor`, `workers`, `memory`, `scratch`, `overviews`, `colormap` and `progress`. For many scenes, `out`
            has `{name}` or `{index}` in it.

    Returns:
        xarray for an xarray source, a path or `out`; otherwise NumPy. Several outputs give a `Dataset` or a dict.
        Many scenes give a list.
    """
    options, count = Options.of(shared, OF_ARRAYS), len(require_windows(windows)._scenes.scenes)
    if prepare is not None and not callable(prepare):
        raise TypeError(f"prepare must be a function of a Batch, not {prepare!r}.")
    keywords = {
        "dims": dims,
        "scale": scale,
        "anchor": anchor,
        "expand": expand,
        "blend": blend,
        "finish": finish,
    }
    keywords |= {"fill": fill, "dtype": dtype, "name": name, "attrs": attrs, "coords": coords}
    masks = for_each_scene("mask", mask, count, windows._many)
    one = _OneScene(keywords, masks, whole_number("batch_size", batch_size), flips, min_iou)
    fed = Model(as_runner(model, device), prepare)
    return (
        archive_job(one, windows, fed, shared, options)
        if windows._many
        else one(0, windows, fed, options, None)[0]
    )


@dataclass(frozen=True)
class _OneScene:
    """Makes a scene's job, and returns it with the signature of the model's outputs, which may be `known`."""

    keywords: dict[str, Any]
    masks: list[Any]
    batch_size: int
    flips: Any
    min_iou: float

    def __call__(
        self, number: int, windows: Windows, model: Model, options: Options, known: Any
    ) -> tuple[Job, Any]:
        valid, mask = asks_for_valid(self.masks[number], windows), mask_by_name(self.masks[number], windows)
        settings = Settings(windows._placement, mask=mask, masks_invalid=valid, **self.keywords)
        if self.flips is not None and np.size(self.flips):
            model = Mirroring(model, self.flips, settings)
        if isinstance(settings.blend, str) and settings.blend == "instances":
            if valid and settings.mask is not None:
                windows = windows[settings.mask.has_any(windows._placement, np.arange(len(windows)))]
                settings = Settings(windows._placement, mask=mask, **self.keywords)
            n = min(self.batch_size, max(len(windows), 1))
            return instances_job(model, windows, n, settings, self.min_iou, options), known
        prediction = Prediction(
            model, windows, min(self.batch_size, max(len(windows), 1)), settings, options, known
        )
        return prediction.job(), prediction.signature
