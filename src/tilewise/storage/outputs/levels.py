"""The Zarr arrays of a pyramid's levels: describing new ones, and adding them to a store that is in use."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import zarr
from zarr.codecs import TransposeCodec
from zarr.storage import MemoryStore

from tilewise.geometry.boxes import Shape
from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids import webknossos
from tilewise.storage.formats.pyramids.levels import Multiscale
from tilewise.storage.formats.zarr import documents
from tilewise.storage.formats.zarr.layout import compressors
from tilewise.storage.outputs.guards import locked
from tilewise.storage.outputs.zarr import RESUME_NOTE, refuse_existing
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location


def describe_level(
    pyramid: Multiscale, shape: Shape, dtype: np.dtype, layout: tuple[Shape, Shape | None], compression: Any
) -> dict[str, Any]:
    """The keywords of `zarr.create_array`. webknossos wants x to vary fastest, and OME nested chunk keys."""
    backwards = pyramid.layout == webknossos.LAYOUT
    keywords = {"shape": shape, "dtype": dtype, "chunks": layout[0], "shards": layout[1], "fill_value": 0}
    keywords["compressors"] = compressors(compression, pyramid.zarr_format)
    if pyramid.zarr_format == 2:
        keys = {"name": "v2", "separator": "/"}
        return keywords | {"order": "F" if backwards else "C", "chunk_key_encoding": keys}
    filters = [TransposeCodec(order=range(len(shape))[::-1])] if backwards else []
    return keywords | {"filters": filters, "dimension_names": pyramid.names}


class AddedLevels:
    """New levels beside a pyramid's own. No reader sees them until the pyramid's metadata lists them.

    Until then each holds the notice of an unfinished output, which lets a later run resume or redo it.
    Making one only looks, and refuses what `if_exists` forbids.
    """

    def __init__(
        self,
        pyramid: Multiscale,
        places: Sequence[Location],
        if_exists: str,
        settings: Mapping[str, Any],
        shard_bytes: int,
    ) -> None:
        self._pyramid, self._places = pyramid, places
        self._record = journal.new_record(settings, shard_bytes)
        self._found = [journal.inspect(place) for place in places]
        self._resuming = if_exists == "resume"
        for place, (state, record) in zip(places, self._found, strict=True):
            if record is None and any(not name.endswith(".partial") for name in place.children()):
                raise FileExistsError(
                    f"{place} is in the way: the pyramid does not list it, and tilewise did not write it. "
                    "Move it, or add it to the metadata."
                )
            if state != "absent" and if_exists == "error":
                refuse_existing(place, "unfinished")
            if record is not None and self._resuming:
                journal.require_same(record, self._record, place)
                self._record["shard_bytes"] = record["shard_bytes"]
        self.shard_bytes: int = self._record["shard_bytes"]
        self._documents: dict[str, Any] = {}

    def sink(self, place: Location, keywords: Mapping[str, Any]) -> ZarrArray:
        keys: dict[str, Any] = {}
        own = {
            "attributes": {journal.ATTRIBUTE: json.dumps(self._record)},
            "zarr_format": self._pyramid.zarr_format,
        }
        array = zarr.create_array(MemoryStore(keys), **{**keywords, **own})
        path = place.url.removeprefix(f"{self._pyramid.location.url}/")
        self._documents |= {f"{path}/{key}": json.loads(keys[key].to_bytes()) for key in sorted(keys)[::-1]}
        return ZarrArray(place, array, resuming=self._resuming)

    @contextmanager
    def writing(self, announce: Callable[[Mapping[str, Any]], None]) -> Iterator[None]:
        """`announce` lists the levels in the pyramid's metadata, given their own documents."""
        root = journal.ROOTS[self._pyramid.zarr_format]
        with locked(self._pyramid.location):
            if [journal.inspect(place) for place in self._places] != self._found:
                raise FileExistsError(f"Another job has just written to {self._pyramid.location}. Try again.")
            for place, (state, _) in zip(self._places, self._found, strict=True):
                if state != "absent" and not self._resuming:
                    _clear(place, root)
                place.put(root, journal.notice(self._record))
            try:
                yield
                for key, document in self._documents.items():
                    self._pyramid.location.put(key, documents.encoded(document))
                for place in self._places if self._pyramid.zarr_format == 2 else ():
                    place.delete(root)
                announce(self._documents)
            except BaseException as error:
                error.add_note(RESUME_NOTE)
                raise


def _clear(place: Location, root: str) -> None:
    """Remove an earlier run's shards. Its record stays until they are gone, so they never pass for ours."""
    for key in place.children() if place.local else place.keys():
        if place.local and (place.local / key).is_dir():
            shutil.rmtree(place.local / key)
        elif key not in (root, ".zarray", ".zattrs"):
            place.delete(key)
