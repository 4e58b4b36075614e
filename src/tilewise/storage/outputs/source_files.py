"""Telling whether a resumed job reads the files that its first run read. A record holds hashes, and no path."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tilewise.storage.stores.location import Location

#: Contents are sampled: so many pieces of so many bytes, from at most so many files.
_PIECES, _PIECE, _MOST_SAMPLED = 8, 2**12, 64


def identify(sources: Sequence[Location]) -> dict[str, Any]:
    """Hashes of their paths, names, contents and times. What lies on a server is known by its address alone."""
    local = [file for source in sources if source.local for file in _files_of(source.local)]
    states = [file.stat() for file in local]
    sampled = [_sample(file) for file in local[:: len(local) // _MOST_SAMPLED + 1]]
    contents = _hash([[state.st_size for state in states], sampled])
    times = [state.st_mtime_ns for state in states]
    return {
        "paths": _hash([source.url for source in sources]),
        "names": _hash([source.name for source in sources]),
        "contents": contents if all(source.local for source in sources) else None,
        "times": _hash([times, [source.url for source in sources if not source.local]]),
        "latest": max(times, default=0),
    }


def compare(was: Mapping[str, Any], now: Mapping[str, Any]) -> Literal["same", "doubtful", "others"]:
    """Files that were moved are the same. One that was written again in its place may only have been repaired."""
    differ = {key for key in now if was.get(key) != now[key]}
    other_contents = "contents" in differ and None not in (was["contents"], now["contents"])
    if ("paths" in differ and other_contents) or {"names", "times"} <= differ:
        return "others"
    return "doubtful" if differ & {"contents", "times"} else "same"


def named(sources: Sequence[Location], was: Mapping[str, Any]) -> str:
    """For a message: those that are newer than the first run's files, or else all."""
    newer = [
        s
        for s in sources
        if s.local and any(f.stat().st_mtime_ns > was["latest"] for f in _files_of(s.local))
    ]
    some = newer or sources
    return ", ".join(map(str, some[:3])) + (f" and {len(some) - 3:,} more" if len(some) > 3 else "")


def _files_of(path: Path) -> list[Path]:
    """A file itself. A store is known by the first few files at each level down to its first chunks."""
    found: list[Path] = []
    while path.is_dir():
        with os.scandir(path) as listing:
            entries = sorted(
                (entry.name, entry.is_dir()) for entry in listing if ".tilewise" not in entry.name
            )
        found += [path / name for name, is_folder in entries if not is_folder][:4]
        if (inner := next((name for name, is_folder in entries if is_folder), None)) is None:
            return found
        path /= inner
    return [path] if path.is_file() else []


def _sample(path: Path) -> bytes:
    pieces = hashlib.blake2b(digest_size=8)
    with suppress(OSError), path.open("rb", buffering=0) as file:  # Reading its cells will say what is wrong.
        last = max(os.fstat(file.fileno()).st_size - _PIECE, 0)
        for piece in range(_PIECES):
            file.seek(last * piece // (_PIECES - 1))
            pieces.update(file.read(_PIECE))
    return pieces.digest()


def _hash(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
