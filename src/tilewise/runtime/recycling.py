"""Using the memory of a large array again, once nobody holds it."""

import math
import weakref
from collections import deque

import numpy as np

#: From this size glibc maps each allocation anew, and the system then clears every page at its first use.
_LEAST = 2**25 - 2**12
#: One at most, in all the process, so that idle memory never adds up.
_spare: deque[np.ndarray] = deque(maxlen=1)


class Recycler:
    def __del__(self) -> None:
        _spare.clear()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """As `np.empty`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _LEAST or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        try:
            memory = _spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) != nbytes:
            memory = np.empty(nbytes, np.uint8)
        # Every view of the array keeps `lease` alive, since that does not own its memory by way of another array.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, _give_back, weakref.ref(self), memory)
        return lease.reshape(shape)


def _give_back(owner: "weakref.ref[Recycler]", memory: np.ndarray) -> None:
    if owner() is not None:
        _spare.append(memory)
