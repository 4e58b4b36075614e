"""Which keys an earlier run has stored."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilewise.storage.stores.location import Location


class EarlierKeys:
    """A server is asked for one list, and not for each key. The list goes to workers, as 8 bytes for a key."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    @cached_property
    def _listed(self) -> np.ndarray:
        return np.sort(_hashes(self._folder.keys()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._folder.local else {"_folder": self._folder, "_listed": self._listed}

    def have(self, keys: Sequence[str]) -> list[bool]:
        if self._folder.local:
            return self._folder.exist(keys)
        wanted = _hashes(keys)
        return list(self._listed.searchsorted(wanted, "right") > self._listed.searchsorted(wanted))


def _hashes(keys: Sequence[str]) -> np.ndarray:
    return np.frombuffer(
        b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys), "<u8"
    )
