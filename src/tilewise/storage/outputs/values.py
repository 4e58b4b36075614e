"""The values of finished tasks, kept inside an unfinished output for a resume."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.storage.stores.location import Location

# The number is the format's version. Values of another version are not found, so their tasks run again.
_VALUES = "values-1"


@dataclass(frozen=True)
class KeptValues:
    location: Location
    resuming: bool

    def put(self, key: str, value: Mapping[str, Any]) -> None:
        file = io.BytesIO()
        np.savez(file, **value)
        self.location.put(f"{_VALUES}/{key}.npz", file.getvalue())

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        stored = self.location.get(f"{_VALUES}/{key}.npz") if self.resuming else None
        return None if stored is None else dict(np.load(io.BytesIO(stored), allow_pickle=False))
