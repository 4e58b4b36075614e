"""`tw.Stitcher`: stitching for people with their own loop."""

from typing import Any

import numpy as np

from tilewise.engine.options import Options
from tilewise.engine.results import Result
from tilewise.geometry.boxes import whole
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.predict.settings import Settings, asks_for_valid, mask_by_name
from tilewise.jobs.predict.stitching.assembly import require_signature, signature_of, stitched_outputs
from tilewise.jobs.windows.api import Windows, require_windows
from tilewise.models.runner import Outputs, as_outputs
from tilewise.runtime.budget import require_fits
from tilewise.storage.formats.zarr.groups import ResultGroup


class Stitcher:
    """Joins a model's outputs in memory, in whatever order their batches come.

    The keywords are those of `tw.predict`. Sums are in the order of adding, so floats may differ from
    `predict`'s by rounding, and class scores are held whole until `result()`.
    """

    def __init__(
        self,
        windows: Windows,
        *,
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
        attrs: Any = None,
        coords: Any = None,
    ) -> None:
        self._placement, self._labelled = require_windows(windows)._placement, windows._input.labelled
        if len(windows._scenes.scenes) > 1:
            raise ValueError("A Stitcher is for one scene. Make one for each, or use tw.predict.")
        if isinstance(blend, str) and blend == "instances":
            raise ValueError('blend="instances" takes two passes. Use tw.predict for it.')
        valid, mask = asks_for_valid(mask, windows), mask_by_name(mask, windows)
        self._settings = Settings(
            self._placement,
            dims,
            scale,
            anchor,
            expand,
            blend,
            finish,
            mask,
            fill,
            dtype,
            name,
            attrs,
            coords,
            valid,
        )
        self._added = np.zeros(len(windows), bool)
        self._canvases: dict[Any, Any] = {}
        self._finished: Any = None

    def add(self, batch: Batch, output: Any) -> None:
        """Take the model's `output` for `batch`, which must come from these windows' `.batches`."""
        placement = getattr(batch, "_placement", None)
        if placement is not self._placement and not self._placement.is_like(placement):
            raise ValueError(
                "add takes a Batch from the Stitcher's own windows, then the model's output for it."
            )
        index, outputs = batch.index, as_outputs(output)
        if (again := index[self._added[index]]).size or len(np.unique(index)) < len(index):
            raise ValueError(
                f"Window {(again if again.size else index)[0]} was added twice. Add each window once."
            )
        if not self._canvases:
            self._begin(outputs, len(index))
        require_signature(outputs, len(index), self._signature)
        origins = self._placement.origins(index)
        for key, canvas in self._canvases.items():
            canvas.add(index, origins, outputs[key])
        self._added[index] = True

    def _begin(self, outputs: Outputs, n: int) -> None:
        self._signature = signature_of(outputs, n)
        stitched = stitched_outputs(self._settings, self._signature, outputs)
        for output in stitched:
            output.geometry.check_spacing(False)
        size = sum(np.prod(p.geometry.shape, dtype=object) * p.blend.canvas_dtype.itemsize for p in stitched)
        require_fits(size, "The result", 'Use tw.predict with out="result.zarr" to stream it to storage.')
        group, options = ResultGroup({output.name: output.array() for output in stitched}, {}), Options.of({})
        request = options.request("predict", {}, self._placement.frame)
        self._result = Result(group, options, request, labelled=self._labelled, several=None not in outputs)
        for output in stitched:
            sink = self._result.sinks[output.name]
            self._canvases[output.geometry.key] = output.canvas(sink, whole(output.geometry.shape), False)

    def result(self) -> Any:
        """What `tw.predict` would return. Every window must have been added."""
        if not self._canvases or not self._added.all():
            missing = np.flatnonzero(~self._added)
            raise ValueError(
                f"{len(missing)} of {len(self._added)} windows have not been added, such as {missing[:5].tolist()}. "
                "Add every batch; drop_last and ranks leave some out."
            )
        if self._finished is None:
            for canvas in self._canvases.values():
                canvas.close()
            self._finished = self._result.for_user()
        return self._finished
