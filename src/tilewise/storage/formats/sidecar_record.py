"""A job's record in a hidden file, beside an output whose format has no place for it."""

import json
from pathlib import Path

from tilewise.storage.stores.location import Location


def path_of(out: Path) -> Path:
    return Location.of(out).beside("record").path


def _version(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def read(location: Location) -> str | None:
    """None if the file has been changed since."""
    notes = location.beside("record")
    found = notes.parent.get_json(notes.name) or {}
    return found.get("record") if found.get("of") == _version(location.path) else None


def beside(out: Path, written: Path, record: str) -> dict[Path, bytes]:
    """The sidecar for the file `written`, once that is renamed to `out`."""
    return {path_of(out): json.dumps({"of": _version(written), "record": record}).encode()}
