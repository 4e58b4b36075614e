"""Outputs that are one file, such as a GeoTIFF.

No such format lets workers write side by side, or tells what a killed run had stored. So tasks fill a hidden
Zarr store beside the file, which is copied into it block by block at the end.
"""

import json
import os

from tilewise.storage.formats import journal
from tilewise.storage.formats.journal import Found
from tilewise.storage.formats.known import FileFormat, file_format
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.outputs.base import Request
from tilewise.storage.outputs.zarr import ZarrOutput, work_beside
from tilewise.storage.stores.location import Location


def inspect_output(location: Location) -> Found:
    """`journal.inspect` for an output of any format, looking first at work in progress beside it."""
    if (form := file_format(location)) is None or location.local is None:
        return work_beside(location, "new") or journal.inspect(location)
    return work_beside(location, "parts") or _inspect_file(form, location)


def _inspect_file(form: FileFormat, location: Location) -> Found:
    if not form.recognises(location):
        return Found("absent")
    return Found("finished", journal.parse_record(form.read_record(location), location))


class FileOutput(ZarrOutput):
    def __init__(self, location: Location, request: Request, form: FileFormat, group: ResultGroup) -> None:
        if location.local is None:
            raise ValueError(
                f"{form.NAME} can only be written to a local path. Write Zarr to {location.parent}."
            )
        self._form, self._group = form, group
        super().__init__(location, request)
        form.check(group)

    def _store_for(self, location: Location) -> Location:
        return location.beside("parts")

    def _look(self) -> dict[Location, Found]:
        file, form, found = self.location, self._form, super()._look()
        work = {where: Found("unfinished", f.record) for where, f in found.items() if f.state != "absent"}
        if work:
            found = work
        if not file.path.exists():
            return found
        if not form.recognises(file):
            raise FileExistsError(
                f"{file} exists and is not a {form.NAME} file. Remove it, or choose another out."
            )
        if self._if_exists != "resume":  # Its record is not read, so that a damaged file can be replaced.
            return {file: Found("finished"), **found}
        return work or {file: _inspect_file(form, file), **found}

    def _commit(self) -> None:
        super()._commit()
        partial, spent = self.location.beside("partial"), self.location.beside("spent")
        cells = {name: self.sink(name) for name in self._group.arrays}
        try:
            self._form.write(partial, self._group, cells, json.dumps(self._record))
            with partial.path.open("rb+") as file:
                os.fsync(file.fileno())
            partial.path.replace(self.location.path.resolve())
        finally:
            partial.path.unlink(missing_ok=True)
        # Renamed first, so that a kill cannot leave a half-deleted store to be resumed.
        spent.remove()
        self._store.path.rename(spent.path)
        spent.remove()
