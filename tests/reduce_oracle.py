"""Downsampling by its definition, one block at a time, in Python's exact numbers."""

from collections import Counter
from fractions import Fraction

import numpy as np


def _mean(values, dtype):
    if dtype.kind != "f":
        return round(Fraction(sum(map(int, values)), len(values)))
    total = np.promote_types(dtype, np.float64).type(0)
    for value in values:
        total += value
    return total / len(values)


def _median(values, dtype):
    ranked = sorted(values)
    low, high = ranked[(len(values) - 1) // 2], ranked[len(values) // 2]
    if dtype.kind == "f" and dtype.itemsize == 8 and np.isinf(low + high):
        return low / 2 + high / 2
    return _mean([low, high], dtype)


def _mode(values, dtype):
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))


REDUCERS = {
    "mean": _mean,
    "median": _median,
    "mode": _mode,
    "min": lambda values, dtype: min(values),
    "max": lambda values, dtype: max(values),
    "nearest": lambda values, dtype: values[0],
}


def oracle(array, factors, method, ignore=None):
    array = np.asarray(array)
    out = np.empty(
        [-(-n // f) for n, f in zip(array.shape, factors, strict=True)], array.dtype.newbyteorder("=")
    )
    with np.errstate(all="ignore"):
        for index in np.ndindex(out.shape):
            block = array[tuple(slice(i * f, (i + 1) * f) for i, f in zip(index, factors, strict=True))]
            values = [v for v in block.ravel() if v == v and v != ignore]
            empty = np.nan if ignore is None else ignore
            out[index] = REDUCERS[method](values, array.dtype) if values else empty
    return out


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
