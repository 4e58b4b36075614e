"""What the jobs whose result is a table share: running them, and putting cells on the ground."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from tilewise.coords.earth.affine import transform_of
from tilewise.coords.earth.crs import crs_of, units_per_coordinate
from tilewise.coords.earth.ground import applied, has_control, is_rotated
from tilewise.coords.frame import Frame
from tilewise.coords.regrid import index_at
from tilewise.engine.options import Options
from tilewise.engine.stages import Stage, run_stages
from tilewise.storage.outputs.memory import MemoryOutput
from tilewise.storage.outputs.scratch import Scratch
from tilewise.storage.outputs.table_file import Contents, TableOutput


class TableResult:
    """Making one checks `out`, and writes nothing. `contents` is called once the stages have run."""

    def __init__(
        self,
        job: str,
        settings: Mapping[str, Any],
        frame: Frame,
        sources: Iterable[Any],
        options: Options,
        contents: Callable[[], Contents],
    ) -> None:
        options.warn_of_layout(job)
        self._options, self._contents = options, cache(contents)
        self._output: TableOutput | MemoryOutput = MemoryOutput({})
        if options.out is not None:
            request = options.request(job, settings, frame, sources)
            self._output = TableOutput(options.out, request, frame, self._contents)
        self.has_geometry = isinstance(self._output, TableOutput) and self._output.has_geometry
        if self.has_geometry and has_control(frame):
            raise ValueError(
                "The source is placed by control points, so its cells have no x and y. Write a .csv file."
            )

    def run(self, stages: Sequence[Stage], scratch: Scratch | None = None) -> pd.DataFrame:
        if isinstance(self._output, TableOutput) and self._output.finished:
            return self._output.read()
        run_stages(stages, self._options, self._output, scratch)
        return self._contents()[0]


def in_coordinates(frame: Frame, positions: Mapping[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
    """For positions at which cell `i` is centred at `i`. A dimension without a coordinate keeps them."""
    found = {
        d: index_at(frame, d, at) if frame.index(d) is not None and len(at) else at
        for d, at in positions.items()
    }
    plane: Any = frame.plane or ()
    from_transform = is_rotated(frame) or (frame.has_crs and any(frame.index(dim) is None for dim in plane))
    if from_transform and set(plane) <= set(positions) and (transform := transform_of(frame)) is not None:
        y, x = plane
        found[x], found[y] = applied(transform, positions[x] + 0.5, positions[y] + 0.5)
    return found


def on_the_map(frame: Frame, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The x and y in the CRS's units, along a new last axis."""
    assert frame.plane is not None
    found = in_coordinates(frame, dict(zip(frame.plane, (rows.ravel(), columns.ravel()), strict=True)))
    points = np.stack([found[dim].reshape(rows.shape) for dim in reversed(frame.plane)], axis=-1)
    return points * units_per_coordinate(frame, crs_of(frame))
