"""The record of how an output was made, and the notice that stands in for an unfinished store's root.

Holding back the root metadata would hide nothing, since `zarr.open` creates it. A root that is not JSON
stops every reader. The notice's first line is for people, and the rest is the record.
"""

import json
import re
from collections.abc import Mapping
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewise.geometry.boxes import Shape
from tilewise.storage.stores.location import Location

FORMAT = 1
#: The attribute of a finished output that holds its record, as JSON text.
ATTRIBUTE = "tilewise"
#: Settings that came with a record's `files`. One without those is not compared in these.
SINCE_FILES = MASK_NAME, METHOD, VARIABLES, CELLS = (
    "the mask's name",
    "how the source is made",
    "the source's variables",
    "a sample of the scene's cells",
)
#: Settings that depend on where the source is stored. They are not compared if its files have only been moved.
BY_PATH = ("what the source is made of", "scenes")
ROOTS = {3: "zarr.json", 2: ".zgroup"}

_PATHS = re.compile(r"( of [\d,]+ files), .*?(?=, hash [0-9a-f]{16})", re.DOTALL)
_NOTICE = b'This tilewise output is unfinished. Run the same job with if_exists="resume" to finish it.\n'


class Found(NamedTuple):
    """What lies at a location, and our record of it if there is one. Another writer's store counts as finished."""

    state: Literal["absent", "unfinished", "finished"]
    record: dict[str, Any] | None = None


def _plain(value: Any) -> Any:
    """As it comes back from JSON, so that the two can be compared."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    finite = isinstance(value, float) and np.isfinite(value)
    return value if finite or isinstance(value, str | int | None) else str(value)


def new_record(settings: Mapping[str, Any], place: Mapping[str, Any], shard_bytes: int) -> dict[str, Any]:
    """`place` tells where the source's cells are. Records of the first release lack it, and `trims`."""
    record = {"format": FORMAT, "settings": _plain(settings), "place": _plain(place)}
    return _without_paths(record) | {"shard_bytes": shard_bytes, "trims": True}


def _without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """A folder is often named after a patient. The hash that follows a view's paths covers them.

    Records of 450713b have the paths, and lose them here to be compared.
    """
    settings = record.get("settings", {})
    if isinstance(recipes := settings.get(BY_PATH[0]), list):
        settings[BY_PATH[0]] = [_PATHS.sub(r"\1", text) if text else text for text in recipes]
    return record


def stored_shards(record: Mapping[str, Any], path: str) -> set[Shape] | None:
    """The positions of the shards that a sparse array of the output has. None if it has them all."""
    listed = record.get("sparse", {}).get(path)
    return None if listed is None else set(map(tuple, listed))


def notice(record: Mapping[str, Any]) -> bytes:
    return _NOTICE + json.dumps(record).encode()


def parse_record(text: str | bytes | None, where: object) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        record = json.loads(text)
        version = int(record["format"])
    except (ValueError, TypeError, KeyError):
        raise OSError(f"{where} is damaged: tilewise's record of it cannot be read.") from None
    if version > FORMAT:
        raise ValueError(
            f"{where} has format {version}, and this tilewise knows up to {FORMAT}. Upgrade tilewise."
        )
    return _without_paths(dict(record))


def inspect(location: Location, likely_absent: bool = False) -> Found:
    """A server is asked for the keys one after another, or if the store is `likely_absent` for all at once."""
    keys = (*ROOTS.values(), ".zarray")
    for key in compress(keys, location.exist(keys)) if likely_absent else keys:
        if (root := location.get(key)) is None:
            continue
        if root.startswith(_NOTICE[:35]):
            return Found("unfinished", parse_record(root.partition(b"\n")[2], location))
        attrs = location.get_json(key).get("attributes") if key == ROOTS[3] else location.get_json(".zattrs")
        return Found("finished", parse_record((attrs or {}).get(ATTRIBUTE), location))
    return Found("absent")


def readable(location: Location) -> Found:
    """`inspect`, with an error for an unfinished store."""
    if (found := inspect(location)).state == "unfinished":
        refuse_unfinished(location)
    return found


def refuse_unfinished(location: Location) -> None:
    raise OSError(
        f'{location} is unfinished: its job is running or was stopped. Run the same job with if_exists="resume" '
        "to finish it."
    )
