"""GeoTIFF and NetCDF outputs.

Neither format lets workers write side by side, or tells what a killed run had stored. So tasks fill a hidden
Zarr store beside the file, which is copied into it block by block at the end.
"""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from tilewise.storage.formats import geotiff, journal, netcdf
from tilewise.storage.formats.zarr.groups import ResultArray
from tilewise.storage.outputs.guards import beside, locked, refuse_overlap
from tilewise.storage.outputs.zarr import RESUME_NOTE, ZarrOutput, refuse_existing
from tilewise.storage.stores.location import Location

_BY_SUFFIX = {".tif": geotiff, ".tiff": geotiff, ".nc": netcdf}


def file_format(location: Location) -> ModuleType | None:
    """The module that writes this kind of file; None for Zarr."""
    return _BY_SUFFIX.get(os.path.splitext(location.name)[1].lower())


def inspect_output(location: Location) -> tuple[str, dict[str, Any] | None]:
    """`journal.inspect` for an output of any format, looking first at work in progress beside it."""
    form, path = file_format(location), location.local and location.local.resolve()
    if form is None or path is None:
        found = path and journal.inspect(Location.of(beside(path, "new")))
        return ("unfinished", found[1]) if found and found[0] != "absent" else journal.inspect(location)
    if (found := journal.inspect(Location.of(beside(path, "parts"))))[0] != "absent":
        return "unfinished", found[1]
    if path.is_file() and form.recognises(path):
        return "finished", journal.parse_record(form.read_record(path), location)
    return "absent", None


class FileOutput:
    def __init__(
        self,
        form: ModuleType,
        location: Location,
        if_exists: str,
        settings: Mapping[str, Any],
        shard_bytes: int,
        sources: Any,
    ) -> None:
        if location.local is None:
            raise ValueError(
                f"{form.NAME} can only be written to a local path. Write Zarr to {location.parent}."
            )
        self._form, self._location, self._path = form, location, location.local.resolve()
        self._record = journal.new_record(settings, shard_bytes)
        self._staging = beside(self._path, "parts")
        state = journal.inspect(Location.of(self._staging))[0]
        self._existed = self._path.exists()
        if if_exists == "error" and (self._existed or state != "absent"):
            refuse_existing(location, "finished" if self._existed else "unfinished")
        if self._existed and not (self._path.is_file() and form.recognises(self._path)):
            raise FileExistsError(
                f"{location} exists and is not a {form.NAME} file. Remove it, or choose another out."
            )
        if if_exists == "replace":
            refuse_overlap(self._path, sources)
        self.finished = self._existed and if_exists == "resume" and state == "absent"
        if self.finished:
            journal.require_same(
                journal.parse_record(form.read_record(self._path), location), self._record, location
            )
        self.store = ZarrOutput(Location.of(self._staging), if_exists, settings, shard_bytes, ())

    def describe(self, arrays: Mapping[Any, ResultArray], attrs: Mapping[Any, Any]) -> None:
        """Say what the file will hold, and refuse what it cannot."""
        self._form.check(arrays)
        self._arrays, self._attrs = arrays, attrs

    def memory(self) -> int:
        """Bytes that the copy at the end needs."""
        sinks = [self.store.sink(name) for name in self._arrays]
        return 4 * max(math.prod(s.shard) * s.dtype.itemsize for s in sinks) + self._form.MEMORY

    @contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self._location):
            if self._path.exists() != self._existed:
                raise FileExistsError(f"Another job has just written to {self._location}. Try again.")
            with self.store.writing():
                yield
            partial = beside(self._path, "partial")
            sources = {name: self.store.sink(name) for name in self._arrays}
            for name, source in sources.items():
                source.location = self.store.location / name
            try:
                self._form.write(partial, self._arrays, sources, self._attrs, json.dumps(self._record))
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
                partial.replace(self._path)
            except BaseException as error:
                partial.unlink(missing_ok=True)
                error.add_note(RESUME_NOTE)
                raise
            # Renamed first, so that a kill cannot leave a half-deleted store to be resumed.
            shutil.rmtree(spent := beside(self._path, "spent"), ignore_errors=True)
            shutil.rmtree(self._staging.rename(spent))
