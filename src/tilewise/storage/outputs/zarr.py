"""A Zarr store being written: unreadable until it is whole, and resumable until then."""

import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import MemoryStore

from tilewise.storage.formats import journal
from tilewise.storage.outputs.guards import beside, locked, refuse_overlap
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

RESUME_NOTE = 'The output is unfinished. Run the same job with if_exists="resume" to keep what is done.'


def refuse_existing(where: object, state: str) -> None:
    raise FileExistsError(
        f'{where} already exists{", unfinished" * (state == "unfinished")}. Pass if_exists="resume" to finish or '
        'reuse it, or if_exists="replace" to overwrite it.'
    )


class ZarrOutput:
    """Making one only looks at `location`, and refuses what `if_exists` forbids.

    Describe the result in `template`, a group in memory; small arrays such as coordinates may hold their data
    there too. Take `sink(path)` for each large array, and fill them inside `with output.writing()`. Leaving
    that block copies the template out, root last. If `finished` is true, there is nothing to do.

    Attributes:
        building: Where the shards go, which is beside `location` when an old output is being replaced.
        resuming: Whether an earlier run left work there.
        shard_bytes: The default size of a shard. Resuming keeps the first run's, whatever the budget is now.
        state: What the earlier run last passed to `save`.
        files: Other small files to store at the end, by key.
    """

    def __init__(
        self,
        location: Location,
        if_exists: str,
        settings: Mapping[str, Any],
        shard_bytes: int,
        sources: Any,
        *,
        consolidate: bool = True,
    ) -> None:
        if location.url.startswith(("http://", "https://")):
            raise ValueError(f"{location} can only be read. Write to a local path or to s3://.")
        if if_exists == "replace":
            if location.local is None:
                raise ValueError(
                    f'if_exists="replace" cannot swap {location} in one step on an object store. '
                    "Write to a new prefix, or delete the old one first."
                )
            refuse_overlap(location.local, sources)
        self.location, self._if_exists, self._consolidate = location, if_exists, consolidate
        self._zarr_format = settings["zarr_format"]
        self._record = journal.new_record(settings, shard_bytes)
        self._found = self._look()
        self.building, state, record = self._found
        self.finished, self.resuming = state == "finished", state == "unfinished"
        self.state = (record or {}).get("state")
        self.shard_bytes = self._record["shard_bytes"] = (record or self._record)["shard_bytes"]
        self.files: dict[str, bytes] = {}
        self._keys: dict[str, Any] = {}
        self.template = zarr.create_group(MemoryStore(self._keys), zarr_format=self._zarr_format)

    def _look(self) -> tuple[Location, str, dict[str, Any] | None]:
        """Where to build, and what is there to carry on from."""
        path = self.location.local and self.location.local.resolve()
        new = path and Location.of(beside(path, "new"))
        state, record = journal.inspect(self.location)
        if state == "absent" and ((path and path.is_file()) or self._holds_files()):
            raise FileExistsError(
                f"{self.location} exists and is not a Zarr store. Remove it, or choose another out."
            )
        if self._if_exists == "resume":
            if new and (replacement := journal.inspect(new))[0] != "absent":
                journal.require_same(
                    replacement[1], self._record, f"the replacement of {self.location} in {new}"
                )
                return new, "unfinished", replacement[1]
            if state != "absent":
                journal.require_same(record, self._record, self.location)
            return self.location, state, record
        if state != "absent" and self._if_exists == "error":
            refuse_existing(self.location, state)
        return new if new and state != "absent" else self.location, "absent", None

    def _holds_files(self) -> bool:
        return any(not name.endswith(".partial") for name in self.location.children())

    def sink(self, path: str) -> ZarrArray:
        """The template's array at `path`, to write to, and to read back in a later stage."""
        array = zarr.open_array(self.template.store, path=path, zarr_format=self._zarr_format)
        return ZarrArray(self.building / path, array, resuming=self.resuming or self.finished)

    def save(self, state: Any) -> None:
        """Keep a small JSON value for a run that resumes this one."""
        self.building.put(journal.ROOTS[self._zarr_format], journal.notice(self._record | {"state": state}))

    @contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self.location):
            if self._look() != self._found:
                raise FileExistsError(f"Another job has just written to {self.location}. Try again.")
            path = self.location.local and self.location.local.resolve()
            if path and not (self.resuming and self.building != self.location):
                _remove(beside(path, "new"))
            self.save(self.state)
            try:
                yield
                self._commit()
            except BaseException as error:
                error.add_note(RESUME_NOTE)
                raise
            if path and self.building != self.location:
                _swap(path)

    def _commit(self) -> None:
        if self.resuming and self.building.local:
            for leftover in (*self.building.local.rglob("*.partial"), *self.building.local.rglob("*.__lock")):
                if leftover.is_file():
                    leftover.unlink(missing_ok=True)
        store = self.template.store
        zarr.open_group(store, zarr_format=self._zarr_format).attrs[journal.ATTRIBUTE] = json.dumps(
            self._record
        )
        if self._consolidate:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*(not part in|does not have a) (the )?Zarr")
                zarr.consolidate_metadata(store, zarr_format=self._zarr_format)
        files = {key: value.to_bytes() for key, value in self._keys.items()} | self.files
        last = {".zmetadata": 1, journal.ROOTS[self._zarr_format]: 2}
        for key in sorted(files, key=lambda key: last.get(key, 0)):
            self.building.put(key, files[key])


def _remove(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def _swap(path: Path) -> None:
    """Killed between the two renames, both stores are whole, and resuming finishes the swap."""
    old = beside(path, "old")
    if path.exists():
        _remove(old)
        path.rename(old)
    beside(path, "new").rename(path)
    _remove(old)
