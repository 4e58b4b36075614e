"""Seeded permutations with random access. They use no NumPy generator, whose streams may change."""

import hashlib
import secrets

import numpy as np

_TABLE_LIMIT = 2**16
_ROUNDS = 6


def derive_key(*parts: int) -> int:
    """A 64-bit key from several integers. Unlike `seed + epoch`, different parts do not collide."""
    digest = hashlib.blake2b(",".join(str(int(part)) for part in parts).encode(), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


def fresh_seed() -> int:
    return secrets.randbits(63)


def mix(values: np.ndarray, key: int) -> np.ndarray:
    """Scramble uint64 `values`, one to one, with the SplitMix64 finaliser."""
    x = values + np.uint64(key)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def uniform(count: int, key: int) -> np.ndarray:
    """So many floats from 0 to below 1."""
    return (
        mix(np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15), key) >> np.uint64(11)
    ) / 2**53


class Permutation:
    """A permutation of `range(n)` in bounded memory: `p(positions)` gives the values at those positions."""

    def __init__(self, n: int, key: int) -> None:
        self._n = n
        self._keys = [derive_key(key, i) for i in range(_ROUNDS)]
        # A Feistel network mixes a handful of bits poorly, so short ranges are sorted by hash instead.
        short = n <= _TABLE_LIMIT
        self._table = np.argsort(mix(np.arange(n, dtype=np.uint64), self._keys[0])) if short else None

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if self._table is not None:
            return self._table[positions]
        values = self._feistel(positions.astype(np.uint64))
        # The network permutes the next power of two; walking each cycle brings strays back in range.
        while (outside := np.flatnonzero(values >= self._n)).size:
            values[outside] = self._feistel(values[outside])
        return values.view(np.int64)

    def _feistel(self, x: np.ndarray) -> np.ndarray:
        bits = (self._n - 1).bit_length()
        low, high = bits // 2, bits - bits // 2
        for key in self._keys:
            right = x & np.uint64(2**low - 1)
            left = ((x >> np.uint64(low)) ^ mix(right, key)) & np.uint64(2**high - 1)
            x = (right << np.uint64(high)) | left
        return x
