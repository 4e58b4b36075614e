"""The largest value that a job's tasks see, wherever they run."""

import threading
import uuid
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilewise.runtime.receipts import post

_LIVE: WeakValueDictionary[str, "Largest"] = WeakValueDictionary()


class Largest:
    """Call it with integer arrays. Its pickle sends what it sees back here."""

    def __init__(self) -> None:
        self.value, self._lock, self._token = 0, threading.Lock(), uuid.uuid4().hex
        _LIVE[self._token] = self

    def __call__(self, values: Any) -> None:
        seen = int(np.max(values, initial=0))
        with self._lock:
            self.value = max(self.value, seen)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_send, self._token)


def _send(token: str, values: np.ndarray) -> None:
    post(partial(_deliver, token, values.max(initial=0)))


def _deliver(token: str, seen: Any) -> None:
    _LIVE[token](seen)
