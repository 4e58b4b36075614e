"""A job's temporary folder: arrays that pass from one stage to the next, and the values of finished tasks."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from tilewise.geometry.boxes import Shape
from tilewise.storage.formats.zarr.layout import compressors
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

# The number is the format's version. Values of another version are not found, so their tasks run again.
_VALUES = "values-1"


@dataclass(frozen=True)
class Scratch:
    """It is removed when its job has succeeded. A `durable` one stays after a failure, for a resume."""

    location: Location
    durable: bool = False
    resuming: bool = False

    def array(
        self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape, shards: Shape | None = None
    ) -> ZarrArray:
        """An array for one stage to write and later ones to read."""
        layout: dict[str, Any] = {"chunks": chunks, "shards": shards, "compressors": compressors("zstd", 3)}
        template = zarr.create_array({}, shape=shape, dtype=dtype, **layout)
        return ZarrArray(self.location / name, template, resuming=self.resuming, complete=True)

    def keep(self, key: str, value: Mapping[str, Any]) -> None:
        file = io.BytesIO()
        np.savez(file, **value)
        self.location.put(f"{_VALUES}/{key}.npz", file.getvalue())

    def kept(self, key: str) -> dict[str, np.ndarray] | None:
        stored = self.location.get(f"{_VALUES}/{key}.npz") if self.resuming else None
        return None if stored is None else dict(np.load(io.BytesIO(stored), allow_pickle=False))
