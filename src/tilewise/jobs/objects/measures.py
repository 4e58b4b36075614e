"""`tw.objects`."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from tilewise.coords.agreement import require_agreement
from tilewise.coords.axes.rulers import is_made_up
from tilewise.coords.earth.affine import transform_of
from tilewise.coords.earth.ground import is_rotated, line_of
from tilewise.coords.frame import Frame
from tilewise.coords.values.bands import NAME, as_words
from tilewise.engine.copying import is_heavy
from tilewise.engine.inputs import Input, take_input
from tilewise.engine.options import JobKeywords, Options
from tilewise.engine.plans import Job, Plan, job
from tilewise.engine.stages import Stage, peak_memory
from tilewise.geometry.boxes import Box, Shape, Tiling, box_shape, box_size, grow, whole
from tilewise.geometry.index import BoxIndex
from tilewise.jobs.objects.label import only_variable
from tilewise.jobs.objects.runs import Runs, as_rows, read_labels
from tilewise.jobs.objects.tables import TableResult, in_coordinates, on_the_map
from tilewise.kernels import measuring, runs
from tilewise.runtime.budget import settle_budget
from tilewise.runtime.extras import require
from tilewise.runtime.receipts import advance
from tilewise.runtime.types import Data
from tilewise.storage.outputs.table_file import Contents
from tilewise.storage.variables import Variable
from tilewise.views.base import read_valid, sources_of

_TASK_CELLS = 2**22
#: Bytes for a cell, besides reading it, if it is a run. An object's own figures count as the result.
_CELL_BYTES = 16
#: By column: the ids, figures that add up, and figures of which the least counts.
Measured = dict[str, np.ndarray]


@job
def objects(
    labels: Data, *, intensity: Data | None = None, **shared: Unpack[JobKeywords]
) -> Job[pd.DataFrame]:
    """A table of the objects in a label image, as `skimage.measure.regionprops` measures them.

    Args:
        labels: Integer ids, of which 0 and nodata are none: a path, or any array that jobs take.
        intensity: An image on the same cells. With bands or channels, each gets columns of its own.
        **shared: `out`, `memory`, `executor` and the like. `out` is a `.csv` or `.parquet` file, or with a CRS a
            `.gpkg` or `.geojson` one. There a point is the centroid, or if that is off its object, the nearest cell.

    Returns:
        A `DataFrame` indexed by `id`: `cells`, and `size` in the coordinates' units; for each dimension such as `y`,
        the centroid `y` in coordinates and the box `y_start`, `y_stop` in cells; and `mean`, `min` and `max`.
    """
    options = Options.of(shared)
    given = take_input(labels, options.storage_options)
    variable, frame = only_variable(given, "objects"), given.frame
    if variable.source.dtype.kind == "f" or len(frame.dims) < 2:
        raise TypeError(
            f"objects needs an image of integer ids, not {variable.source.dtype} of {frame.sizes}. tw.label makes one."
        )
    image = None if intensity is None else _Image.of(take_input(intensity, options.storage_options), frame)
    measure = _Measure(variable, image, [_Axis.of(frame, dim) for dim in frame.dims])
    variables = [variable, *([image.variable] if image else [])]
    each = (
        _CELL_BYTES
        + variable.source.dtype.itemsize * (variable.source.overhead + 1)
        + (image.cell_bytes if image else 0)
    )
    tile = _tile(
        frame, variables, min(_TASK_CELLS, options.budget.each(options.executor.per_machine) // each)
    )
    tasks, memory = Tiling(whole(frame.shape), tile), each * math.prod(map(min, tile, frame.shape))
    if not is_heavy([each.source for each in variables]):
        settle_budget(options.memory, memory)
    parts, points = [measure.nothing()], list[np.ndarray]()

    def collect(values: Iterator[Measured]) -> list[Stage]:
        for value in values:
            parts.append(value)
            waiting = sum(part["sums"].nbytes + part["least"].nbytes for part in parts[1:])
            if waiting > max(4 * parts[0]["sums"].nbytes, options.budget.unmerged) or len(parts) > 256:
                parts[:] = [_merged(parts)]
        parts[:] = [_merged(parts)]
        return [_points_stage(measure, parts[0], stage, points)] if result.has_geometry else []

    def contents() -> Contents:
        def geometries() -> Any:
            rows, columns = (points[0][:, frame.dims.index(dim)] for dim in frame.plane or ())
            return require("shapely", "geo").points(on_the_map(frame, rows, columns))

        return measure.table(parts[0], frame), geometries

    settings = given.geometry() | {"nodata": variable.nodata, "intensity": image and image.identity}
    result = TableResult("objects", settings, frame, [given, *sources_of(variables[1:])], options, contents)
    stage = Stage("measure", tasks, measure, len(tasks), math.prod(frame.shape), "cell", memory)
    stage = replace(stage, collect=collect, ordered=True, keep=True)
    read = sum(each.source.nbytes for each in variables) + variable.source.nbytes * result.has_geometry
    plan = Plan("objects", len(tasks) * (1 + result.has_geometry), read, None, peak_memory([stage], options))
    return Job(lambda: plan, lambda: result.run([stage]))


def _tile(frame: Frame, variables: Sequence[Variable], cells: int) -> Shape:
    """Whole chunks of the labels, and of the image too where both fit; then long rows."""
    shape = tuple(max(n, 1) for n in frame.shape)
    own, *others = (dict(zip(v.dims, v.source.chunks or (), strict=False)) for v in variables)
    tile = tuple(min(own.get(dim, 1), n) for dim, n in zip(frame.dims, shape, strict=True))
    for chunks in others:
        both = tuple(
            min(max(t, chunks.get(dim, 1)), n) for dim, t, n in zip(frame.dims, tile, shape, strict=True)
        )
        tile = both if math.prod(both) <= max(cells, math.prod(chunks.values())) else tile
    for axis in reversed(range(len(shape))):
        tile = grow(tile, shape, cells, [axis])
    return tile


@dataclass(frozen=True)
class _Axis:
    """An uneven coordinate has its own `places` and `widths`. Otherwise places are cell numbers, all `width` wide."""

    width: float = 1.0
    places: np.ndarray | None = None
    widths: np.ndarray | None = None

    @classmethod
    def of(cls, frame: Frame, dim: Hashable) -> "_Axis":
        values, measured = frame.along(dim), dim in frame.spatial or is_made_up(dim) or not frame.spatial
        if is_rotated(frame) and dim in (frame.plane or ()):
            transform: Any = transform_of(frame)
            return cls(abs(float(np.linalg.det(transform[:, 1:]))) if frame.direction(dim) == "Y" else 1.0)
        if (line := line_of(frame, dim)) is not None:
            return cls(abs(line.step) if measured else 1.0)
        if values is None or values.dtype.kind not in "iuf" or len(values) < 2:
            return cls()
        return cls(1.0, values.astype(float), np.abs(np.gradient(values.astype(float))) if measured else None)

    def along(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        places = np.arange(span.start, span.stop) if self.places is None else self.places[span]
        return places, np.ones(len(places)) if self.widths is None else self.widths[span]


@dataclass(frozen=True)
class _Image:
    """`variable` has the labels' names for its dimensions. Each step along its others is a band, with a suffix."""

    variable: Variable
    dims: tuple[Hashable, ...]
    suffixes: list[str]
    identity: dict[str, Any]

    @classmethod
    def of(cls, given: Input, labels: Frame) -> "_Image":
        variable, frame = only_variable(given, "intensity"), given.frame
        if not set(labels.dims) & set(frame.dims) or all(map(is_made_up, (*labels.dims, *frame.dims))):
            last = frame.shape[-len(labels.dims) :] == labels.shape
            own = frame.dims[-len(labels.dims) :] if last else frame.dims[: len(labels.dims)]
            frame = frame.renamed(
                {dim: f"band {dim}" for dim in frame.dims} | dict(zip(own, labels.dims, strict=False))
            )
        # A raster's one band of labels is not the image's first.
        frame = frame.renamed(
            {d: f"band {d}" for d, n in labels.sizes.items() if n == 1 and d not in labels.spatial}
        )
        shared = [dim for dim in labels.dims if labels.sizes[dim] > 1 or dim in frame.dims]
        if not set(shared) <= set(frame.dims):
            raise ValueError(
                f"intensity, {given.frame.sizes}, lacks dimensions of the labels, {labels.sizes}."
            )
        require_agreement(("The labels", "intensity"), labels, frame, shared)
        names = dict(zip(variable.dims, frame.dims, strict=True))
        others = [d for d in frame.dims if d not in shared]
        suffixes = [""]
        for dim in (dim for dim in others if frame.sizes[dim] > 1):
            known = [v for key, v in frame.coords.items() if key in (NAME, dim) and v.dims == (dim,)]
            words = next(
                (w for v in known if len(set(w := as_words(v.values))) == v.size), range(frame.sizes[dim])
            )
            suffixes = [f"{suffix}_{word}" for suffix in suffixes for word in words]
        mask = variable.mask and Variable(
            variable.mask.source, tuple(names[dim] for dim in variable.mask.dims)
        )
        return cls(
            Variable(variable.source, frame.dims, {}, variable.nodata, mask),
            labels.dims,
            suffixes,
            given.geometry(),
        )

    @property
    def cell_bytes(self) -> int:
        source = self.variable.source
        return 9 + len(self.suffixes) * (source.dtype.itemsize * (source.overhead + 1) + 1)

    def bands(self, box: Box) -> Iterator[np.ndarray]:
        """Each as rows of floats, with NaN for nodata."""
        spans, dims = dict(zip(self.dims, box, strict=True)), self.variable.dims
        own = tuple(
            spans.get(dim, slice(0, n)) for dim, n in zip(dims, self.variable.source.shape, strict=True)
        )
        others = [axis for axis, dim in enumerate(dims) if dim not in spans]
        order = [*others, *(dims.index(dim) for dim in self.dims if dim in dims)]
        values, valid = (
            each if each is None else each.transpose(order) for each in read_valid(self.variable, own)
        )
        assert values is not None
        for band in np.ndindex(*values.shape[: len(others)]):
            floats = values[band].astype(float, "C")
            if valid is not None:
                floats[~valid[band]] = np.nan
            yield floats.reshape(-1, box_shape(box)[-1])


@dataclass(frozen=True)
class _Measure:
    variable: Variable
    image: _Image | None
    axes: list[_Axis]

    def runs_in(self, box: Box) -> tuple[Runs, np.ndarray]:
        """With labels from 0, and the id of each."""
        cells = as_rows(read_labels(self.variable, box))
        found = Runs.of(cells)
        ids = runs.number_values(cells, found.rows, found.starts, len(cells), found.labels)
        return found, ids.view(self.nothing()["ids"].dtype)

    def nothing(self) -> Measured:
        dtype, bands = self.variable.source.dtype, len(self.image.suffixes) if self.image else 0
        ids = np.empty(0, np.uint8 if dtype.kind == "b" else dtype)
        return {
            "ids": ids,
            "sums": np.empty((0, 2 + len(self.axes) + 2 * bands)),
            "least": np.empty((0, 2 * len(self.axes) + 2 * bands)),
        }

    def __call__(self, box: Box) -> Measured:
        (found, ids), shape = self.runs_in(box), box_shape(box)
        tables = np.zeros((2, len(shape), max(shape) + 1))
        for axis, (own, span) in enumerate(zip(self.axes, box, strict=True)):
            tables[:, axis, : shape[axis]] = own.along(span)
        tables[:, -1] = np.cumsum(tables[:, -1], axis=1) - tables[:, -1]
        sums = np.zeros((len(ids), 2 + len(shape)))
        ends = np.full((len(ids), 2 * len(shape)), 2**31 - 1, np.int32)
        measuring.measure_runs(*found, np.array(shape), tables[0], tables[1], sums, ends)
        adding, least = [sums], [ends + np.array([(s.start, -s.start) for s in box], float).ravel()]
        for floats in self.image.bands(box) if self.image else ():
            figures = np.tile([0, 0, np.inf, np.inf], (len(ids), 1))
            measuring.measure_values(*found, floats, figures)
            adding.append(figures[:, :2])
            least.append(figures[:, 2:])
        advance(box_size(box))
        return {"ids": ids, "sums": np.hstack(adding), "least": np.hstack(least)}

    def centres(self, measured: Measured) -> np.ndarray:
        """In cells."""
        centres = measured["sums"][:, 2 : 2 + len(self.axes)] / measured["sums"][:, :1]
        for column, axis in zip(centres.T, self.axes, strict=True):
            if axis.places is not None:
                order = np.argsort(axis.places)
                column[:] = np.interp(column, axis.places[order], order)
        return centres

    def table(self, measured: Measured, frame: Frame) -> pd.DataFrame:
        sums, least, k = measured["sums"], measured["least"], len(self.axes)
        columns = {
            "cells": sums[:, 0].astype(np.int64),
            "size": sums[:, 1] * math.prod(a.width for a in self.axes),
        }
        places = in_coordinates(frame, dict(zip(frame.dims, self.centres(measured).T, strict=True)))
        for axis, (dim, n) in enumerate(frame.sizes.items()):
            if n != 1 or dim in frame.spatial or is_made_up(dim):
                start, stop = least[:, 2 * axis].astype(np.int64), -least[:, 2 * axis + 1].astype(np.int64)
                columns |= {str(dim): places[dim], f"{dim}_start": start, f"{dim}_stop": stop}
        for band, suffix in enumerate(self.image.suffixes if self.image else ()):
            count, total = sums[:, 2 + k + 2 * band :][:, :2].T
            low, negated = np.where(count > 0, least[:, 2 * k + 2 * band :][:, :2].T, np.nan)
            mean = np.divide(total, count, out=np.full(len(count), np.nan), where=count > 0)
            columns |= {f"mean{suffix}": mean, f"min{suffix}": low, f"max{suffix}": -negated}
        return pd.DataFrame(columns, pd.Index(measured["ids"], name="id"), copy=False)

    def nearest(self, task: tuple[Box, np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For the objects in a box, given sorted ids and their centres: their ids, and what `nearest_cells` gives."""
        box, known, centres = task
        (found, ids), corner = self.runs_in(box), np.array([span.start for span in box])
        best = np.full((len(ids), 1 + len(box)), np.inf)
        measuring.nearest_cells(
            *found, np.array(box_shape(box)), centres[np.searchsorted(known, ids)] - corner, best
        )
        advance(box_size(box))
        return ids, best + np.append(0, corner)


def _merged(parts: Sequence[Measured]) -> Measured:
    ids = np.concatenate([part["ids"] for part in parts])
    order, is_new = np.argsort(ids, kind="stable"), np.ones(len(ids), bool)
    ids, rows = ids[order], np.empty(len(ids), np.int64)
    is_new[1:] = ids[1:] != ids[:-1]
    rows[order], ids = np.cumsum(is_new) - 1, ids[is_new]
    sums = np.zeros((len(ids), parts[0]["sums"].shape[1]))
    least = np.full((len(ids), parts[0]["least"].shape[1]), np.inf)
    for part in parts:
        own, rows = np.split(rows, [len(part["ids"])])
        measuring.merge_rows(own, part["sums"], part["least"], sums, least)
    return {"ids": ids, "sums": sums, "least": least}


def _points_stage(measure: _Measure, measured: Measured, like: Stage, points: list[np.ndarray]) -> Stage:
    """It puts in `points` a place on each object, in cells: its centroid, or else its cell that is nearest to that."""
    ids, centres, k = measured["ids"], measure.centres(measured), len(measure.axes)
    index = BoxIndex(measured["least"][:, 0 : 2 * k : 2], -measured["least"][:, 1 : 2 * k : 2])

    def tasks() -> Iterator[tuple[Box, np.ndarray, np.ndarray]]:
        for box in like.tasks:
            near = index.touching([span.start for span in box], [span.stop for span in box])
            yield box, ids[near], centres[near]

    def collect(values: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        best = np.full((len(ids), 1 + k), np.inf)
        for some, found in values:
            rows = np.searchsorted(ids, some)
            nearer = found[:, 0] < best[rows, 0]
            best[rows[nearer]] = found[nearer]
        on_it = (np.abs(best[:, 1:] - centres) < 0.499).all(axis=1, keepdims=True)
        points.append(np.where(on_it, centres, best[:, 1:]))

    return replace(like, name="place points", tasks=tasks(), run=measure.nearest, collect=collect, keep=False)
