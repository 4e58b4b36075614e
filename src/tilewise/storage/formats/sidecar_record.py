"""A job's record in a hidden file, beside an output whose format has no place for it."""

import json
from pathlib import Path

from tilewise.storage.stores.location import Location
from tilewise.storage.stores.s3 import Prefix

_NOTE = "tilewise-version"


def _version(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def notes_for(written: Path) -> dict[str, str]:
    """On S3, an object's metadata tells which file it was uploaded from."""
    return {_NOTE: json.dumps(_version(written))}


def read(location: Location) -> str | None:
    """None if the file has been changed since."""
    notes = location.beside("record")
    found = notes.parent.get_json(notes.name) or {}
    if location.local:
        version = _version(location.local)
    else:
        stored = location.on_s3(Prefix.look)
        version = json.loads(stored.notes.get(_NOTE, "[]") if stored else "[]")
    return found.get("record") if found.get("of") == version else None


def beside(out: Location, written: Path, record: str) -> dict[Location, bytes]:
    """The sidecar for the file `written`, once that has become `out`."""
    return {out.beside("record"): json.dumps({"of": _version(written), "record": record}).encode()}
