"""Where a job's arrays go: memory, a Zarr group, a GeoTIFF or a NetCDF file."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from tilewise.coords.frame import Frame
from tilewise.engine.dims import extents, is_sequence
from tilewise.engine.options import Options
from tilewise.engine.stages import Stage, run_stages
from tilewise.geometry.boxes import Shape
from tilewise.runtime.budget import require_fits
from tilewise.storage import opening
from tilewise.storage.formats.zarr.groups import ResultArray, describe_group
from tilewise.storage.formats.zarr.layout import choose_layout, write_overhead
from tilewise.storage.outputs.file import FileOutput, file_format, inspect_output
from tilewise.storage.outputs.memory import MemorySink
from tilewise.storage.outputs.zarr import refuse_existing
from tilewise.storage.sources.base import Sink


class Result:
    """The arrays that a job fills through `sinks`. Making one checks everything and writes nothing.

    Args:
        settings: What resuming compares, besides the shared keywords.
        sources: Any object that holds the job's sources, which are never replaced.
        labelled: Whether a result in memory is xarray.
        several: Whether the result is a dict or `Dataset`, even of one array.

    Attributes:
        overhead: Bytes that each running task needs for writing, besides its own buffers.
        least: Bytes that finishing the output needs, after the tasks.
    """

    def __init__(
        self,
        arrays: Mapping[Hashable, ResultArray],
        options: Options,
        job: str,
        settings: Mapping[str, Any],
        sources: Any,
        *,
        labelled: bool,
        several: bool,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        self._options, self._labelled, self._several, self._attrs = (
            options,
            labelled,
            several,
            dict(attrs or {}),
        )
        self._arrays = _side_by_side(arrays)
        self.nbytes = sum(array.nbytes for array in arrays.values())
        self.overhead = self.least = 0
        self.finished = False
        self._output: Any = None
        self.sinks: dict[Hashable, Sink]
        if options.out is None:
            require_fits(self.nbytes, "The result", 'Pass out="result.zarr" to stream it to storage.')
            self.sinks = {name: MemorySink(a.frame.shape, a.dtype) for name, a in arrays.items()}
            return
        settings = {**settings, "result": {n: [a.frame.sizes, a.dtype] for n, a in arrays.items()}}
        if (form := file_format(options.out)) is None:
            store = self._output = options.zarr_output(job, settings, sources)
        else:
            every = options.settings(job, settings)
            self._output = FileOutput(
                form, options.out, options.if_exists, every, options.shard_bytes, sources
            )
            self._output.describe(self._arrays, self._attrs)
            store = self._output.store
        self.finished = self._output.finished
        layouts = {
            name: self._layout(array, store.shard_bytes, arrays.values()) for name, array in arrays.items()
        }
        describe_group(store, self._arrays, self._attrs, layouts, options.compression)
        self.sinks = {name: store.sink(str(name)) for name in arrays}
        largest = max(math.prod(sink.shard) * sink.dtype.itemsize for sink in self.sinks.values())
        self.overhead = write_overhead(largest)
        self.least = 0 if form is None else self._output.memory()

    def _layout(self, array: ResultArray, shard_bytes: int, every: Any) -> tuple[Shape, Shape | None]:
        known = {dim for other in every for dim in other.frame.dims}
        chunks, shards = (
            _by_axis(n, getattr(self._options, n), array.frame, known) for n in ("chunks", "shards")
        )
        # Each array's shard is the same share of it, so that all their shards cover about the same ground.
        share = shard_bytes * array.nbytes // max(self.nbytes, 1)
        return choose_layout(array.frame.shape, array.dtype.itemsize, share, chunks, shards, array.order)

    def describe(self) -> dict[str, object]:
        """Rows for a plan."""
        rows: dict[str, object] = {"out": self._options.out or "in memory"}
        for name, array in self._arrays.items():
            sizes = ", ".join(f"{dim}: {n}" for dim, n in array.frame.sizes.items())
            shards = "" if self._output is None else f" in shards of {self.sinks[name].shard}"
            rows[f"result {name!r}" if self._several else "result"] = f"({sizes}) {array.dtype}{shards}"
        return rows

    def run(self, stages: Sequence[Stage]) -> Any:
        """Run the stages that fill the sinks, and return what the user gets."""
        if not self.finished:
            run_stages(stages, self._options, self._output and self._output.writing())
        if self._options.out is None:
            return self.in_memory()
        names = [str(name) for name in self._arrays]
        return opening.open(self._options.out, names if self._several else names[0])

    def in_memory(self) -> Any:
        cells: dict[Hashable, Any] = {name: sink.array for name, sink in self.sinks.items()}
        if self._labelled:
            for name, array in self._arrays.items():
                nodata = {} if array.nodata is None else {"_FillValue": array.dtype.type(array.nodata)}
                cells[name] = array.frame.dress(cells[name], name, array.attrs | nodata)
        if not self._several:
            return next(iter(cells.values()))
        return xr.Dataset(cells, attrs=self._attrs) if self._labelled else cells


def earlier_settings(options: Options) -> dict[str, Any] | None:
    """The settings of the run that is being resumed, if any. An output that is in the way is refused here."""
    if (out := options.out) is None or options.if_exists == "replace":
        return None
    state, record = inspect_output(out)
    if state != "absent" and options.if_exists == "error":
        refuse_existing(out, state)
    return record and record["settings"]


def _by_axis(name: str, value: Any, frame: Frame, known: set[Hashable]) -> Any:
    if value is None or isinstance(value, str):
        return None if name == "chunks" and value in (None, "auto") else value
    if isinstance(value, Mapping):  # It may name dimensions that only another of the result's arrays has.
        value = {dim: n for dim, n in value.items() if dim in frame.dims or dim not in known}
    elif is_sequence(value) and len(frame.dims) < len(value) <= len(known):
        value = value[len(value) - len(frame.dims) :]
    elif not is_sequence(value) and not frame.spatial:
        value = dict.fromkeys(frame.dims, value)
    return {frame.dims.index(dim): n for dim, n in extents(name, value, frame).items()}


def _side_by_side(arrays: Mapping[Hashable, ResultArray]) -> dict[Hashable, ResultArray]:
    """Make the arrays fit one `Dataset`: where two disagree on `y`, the smaller one's becomes `y_<name>`."""
    sizes: dict[Hashable, int] = {}
    coords: dict[Hashable, xr.Variable] = {}
    fitted = {}
    for name, array in sorted(arrays.items(), key=lambda item: -math.prod(item[1].frame.shape)):
        frame = array.frame
        if name in frame.coords or name in frame.sizes:
            raise ValueError(
                f"The result cannot be called {name!r}, like one of its coordinates or dimensions."
            )
        clashes = {dim for dim, n in frame.sizes.items() if sizes.get(dim, n) != n}
        clashes |= {key for key, v in frame.coords.items() if key in coords and not v.identical(coords[key])}
        clashes |= {key for key, v in frame.coords.items() if clashes & set(v.dims)}
        frame = frame.renamed({key: f"{key}_{name}" for key in clashes})
        sizes, coords = sizes | frame.sizes, coords | frame.coords
        fitted[name] = replace(array, frame=frame)
    return {name: fitted[name] for name in arrays}
