"""Where a job's arrays go: memory, a Zarr group, a GeoTIFF or a NetCDF file."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import xarray as xr
import zarr

from tilewise.engine.arguments import piece_lengths
from tilewise.engine.options import Options
from tilewise.engine.stages import Stage, run_stages
from tilewise.geometry.boxes import Box, Shape, tiles_touching
from tilewise.runtime.budget import require_fits
from tilewise.storage import opening
from tilewise.storage.formats.known import file_format
from tilewise.storage.formats.zarr.groups import ResultArray, ResultGroup, describe_group
from tilewise.storage.outputs.base import Request, refuse_existing
from tilewise.storage.outputs.file import FileOutput, inspect_output
from tilewise.storage.outputs.memory import MemoryOutput, MemorySink
from tilewise.storage.outputs.scratch import Scratch
from tilewise.storage.outputs.zarr import ZarrOutput
from tilewise.storage.sources.base import Sink
from tilewise.storage.stores.bulk import write_overhead


class Result:
    """The arrays that a job fills through `sinks`. Making one checks everything and writes nothing.

    Args:
        request: From `Options.request`, for a stored result.
        labelled: Whether a result in memory is xarray.
        several: Whether the result is a dict or `Dataset`, even of one array.

    Attributes:
        overhead: Bytes that each running task needs for writing, besides its own buffers.
        at_end: Bytes that finishing the output needs, after the tasks.
    """

    def __init__(
        self, group: ResultGroup, options: Options, request: Request, *, labelled: bool, several: bool
    ) -> None:
        self.options, self._labelled, self._several = options, labelled, several
        self._group = replace(group, arrays=_side_by_side(group.arrays))
        self.nbytes = sum(array.nbytes for array in group.arrays.values())
        self._dims = {dim for array in group.arrays.values() for dim in array.frame.dims}
        self.overhead = self.at_end = 0
        self.sinks: dict[Hashable, Sink]
        self.output: ZarrOutput | MemoryOutput
        if (out := options.out) is None:
            require_fits(self.nbytes, "The result", 'Pass out="result.zarr" to stream it to storage.')
            self.output = MemoryOutput({name: _allocate(array) for name, array in group.arrays.items()})
            remote = not options.executor.shares_memory
            self.sinks = {name: MemorySink(name, cells, remote) for name, cells in self.output.arrays.items()}
            return
        shapes = {name: [array.frame.sizes, array.dtype] for name, array in group.arrays.items()}
        request, form = replace(request, settings={**request.settings, "result": shapes}), file_format(out)
        output = FileOutput(out, request, form, self._group) if form else ZarrOutput(out, request)
        self.output = output
        self._layouts = {name: self._layout(array, output) for name, array in group.arrays.items()}
        describe_group(output.template, self._group, self._layouts, options.compression)
        self.sinks = {name: output.sink(str(name)) for name in group.arrays}
        largest = max(math.prod(sink.shard) * sink.dtype.itemsize for sink in self.sinks.values())
        self.overhead = write_overhead(largest)
        self.at_end = 4 * largest + form.MEMORY if form else 0

    def _layout(self, array: ResultArray, output: ZarrOutput) -> tuple[Shape, Shape | None]:
        frame = array.frame
        others = {dim: None for dim in self._dims if dim not in frame.dims}
        chunks = piece_lengths("chunks", self.options.chunks, frame, others)
        shards = piece_lengths("shards", self.options.shards, frame, others)
        # Each array's shard is the same share of it, so that all their shards cover about the same ground.
        share = Fraction(array.nbytes, max(self.nbytes, 1))
        return output.layout(frame.shape, array.dtype, chunks, shards, array.order, share=share)

    def write_only(self, boxes: Mapping[Hashable, Sequence[Box]], fills: Mapping[Hashable, Any]) -> bool:
        """Promise that each stored array has its fill outside its `boxes`, which are whole shards.

        Returns whether the other shards can be left out. In Zarr v2, xarray takes a fill value for nodata, so there
        the fill must be the one that the array has anyway.
        """
        output = self.output
        assert isinstance(output, ZarrOutput)
        for name, fill in fills.items():
            usual = zarr.open_array(output.template.store, path=str(name)).fill_value or 0
            if self.options.zarr_format == 2 and not np.array_equal(fill, usual, equal_nan=True):
                return False
        shards = {
            str(n): [at for box in some for at in tiles_touching(box, self.sinks[n].shard)]
            for n, some in boxes.items()
        }
        if not output.leave_out_all_but(shards):
            return False
        if self.options.zarr_format == 3:
            describe_group(output.template, self._group, self._layouts, self.options.compression, fills)
        self.sinks = {name: output.sink(str(name)) for name in self.sinks}
        return True

    def describe(self) -> dict[str, object]:
        """Rows for a plan."""
        rows: dict[str, object] = {"out": self.options.out or "in memory"}
        for name, array in self._group.arrays.items():
            sizes = ", ".join(f"{dim}: {n}" for dim, n in array.frame.sizes.items())
            shards = f" in shards of {self.sinks[name].shard}" if self.options.out else ""
            rows[f"result {name!r}" if self._several else "result"] = f"({sizes}) {array.dtype}{shards}"
        return rows

    def run(self, stages: Sequence[Stage], scratch: Scratch | None = None) -> Any:
        """Run the stages that fill the sinks, and return what the user gets."""
        run_stages(stages, self.options, self.output, scratch)
        return self.for_user()

    def for_user(self) -> Any:
        if not isinstance(self.output, MemoryOutput):
            names = [str(name) for name in self._group.arrays]
            return opening.open(self.output.location, names if self._several else names[0])
        cells: dict[Hashable, Any] = dict(self.output.arrays)
        if self._labelled:
            for name, array in self._group.arrays.items():
                nodata = {} if array.nodata is None else {"_FillValue": array.dtype.type(array.nodata)}
                cells[name] = array.frame.dress(cells[name], name, array.attrs | nodata)
        if not self._several:
            return next(iter(cells.values()))
        return xr.Dataset(cells, attrs=dict(self._group.attrs)) if self._labelled else cells


def _allocate(array: ResultArray) -> np.ndarray:
    if array.like is None:
        return np.zeros(array.frame.shape, array.dtype)
    return np.empty_like(array.like, array.dtype, shape=array.frame.shape)


def earlier_settings(options: Options) -> dict[str, Any] | None:
    """The settings of the run that is being resumed, if any. An output that is in the way is refused here."""
    if (out := options.out) is None or options.if_exists == "replace":
        return None
    state, record = inspect_output(out)
    if state != "absent" and options.if_exists == "error":
        refuse_existing(out, state)
    return record and record["settings"]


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
