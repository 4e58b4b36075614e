"""Changing the metadata of a Zarr store that others wrote, and leaving the rest of it as it is."""

import json
from collections.abc import Mapping
from typing import Any

from tilewise.storage.formats import journal
from tilewise.storage.stores.location import Location


def encoded(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode()


def group_attributes(location: Location) -> tuple[int, dict[str, Any]] | None:
    """The Zarr format and attributes of the group at `location`, if there is one."""
    if (root := location.get_json("zarr.json")) is not None:
        return (3, root.get("attributes") or {}) if root.get("node_type") == "group" else None
    attributes = location.get_json(".zattrs")
    return (2, attributes or {}) if location.exist([".zgroup"])[0] else None


def group_documents(location: Location, zarr_format: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What to store for the group at `location`, new or not, to have these attributes."""
    if zarr_format == 2:
        return {".zgroup": {"zarr_format": 2}, ".zattrs": attributes}
    root = location.get_json("zarr.json") or {"zarr_format": 3, "node_type": "group"}
    return {"zarr.json": root | {"attributes": attributes}}


def publish(location: Location, documents: Mapping[str, Any]) -> None:
    """Store `documents` in order, then bring up to date any consolidated copy, here or in a group above."""
    for key, document in documents.items():
        if document != location.get_json(key):
            location.put(key, encoded(document))
    while _consolidate(location, documents) and (parent := parent_of(location)):
        location, documents = parent, {f"{location.name}/{key}": value for key, value in documents.items()}


def _consolidate(location: Location, documents: Mapping[str, Any]) -> bool:
    """False if `location` is not a finished group."""
    try:
        if journal.inspect(location).state != "finished":
            return False
    except PermissionError:  # The user's rights may end at the store itself.
        return False
    if (older := location.get_json(".zmetadata")) is not None:
        older["metadata"].update(documents)
        older["metadata"] = dict(sorted(older["metadata"].items(), key=_by_depth))
        location.put(".zmetadata", encoded(older))
    if (root := location.get_json("zarr.json")) and root.get("consolidated_metadata"):
        for key, document in documents.items():
            if key.endswith("/zarr.json"):
                node = {name: value for name, value in document.items() if name != "consolidated_metadata"}
                root["consolidated_metadata"]["metadata"][key.removesuffix("/zarr.json")] = node
        # zarr-python loses the children of a group that are not listed side by side.
        nodes = root["consolidated_metadata"]["metadata"]
        root["consolidated_metadata"]["metadata"] = dict(sorted(nodes.items(), key=_by_depth))
        location.put("zarr.json", encoded(root))
    return True


def _by_depth(item: tuple[str, Any]) -> tuple[int, list[str]]:
    return item[0].count("/"), item[0].split("/")


def parent_of(location: Location) -> Location | None:
    """None at the top of a file system, a bucket or a server."""
    return None if location.is_top else location.parent
