"""Checking plain arguments: choices, values by dimension, and numbers that must fit a dtype."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)


def by_name(name: str, values: Mapping[Any, Any], dims: Sequence[Hashable]) -> dict[Hashable, Any]:
    """A dict keyed by names or axis numbers, as one keyed by names, in the order of `dims`."""
    found = {}
    for key, value in values.items():
        if isinstance(key, int | np.integer) and key not in dims and -len(dims) <= key < len(dims):
            key = dims[int(key)]
        if key not in dims:
            raise ValueError(f"{name} names the unknown dimension {key!r}. The dimensions are {list(dims)}.")
        if key in found:
            raise ValueError(f"{name} gives dimension {key!r} twice: {dict(values)}.")
        found[key] = value
    return {dim: found[dim] for dim in dims if dim in found}


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    return value


def held_by(dtype: np.dtype, value: Any) -> Any:
    """`value` as a scalar of `dtype`, or None. Floats may round; nothing may wrap, overflow or lose a fraction."""
    if value is None or isinstance(value, str) or dtype.hasobject or np.ndim(value):
        return None
    try:
        with np.errstate(over="raise"):
            held = np.array(int(value) if dtype.kind in "biu" else value, dtype)[()]
    except (ArithmeticError, TypeError, ValueError):
        return None
    return held if dtype.kind not in "biu" or int(held) == value else None


def fitting_value(name: str, value: Any, dtype: np.dtype) -> Any:
    if (held := held_by(dtype, value)) is None:
        raise ValueError(
            f"{name}={value!r} does not fit {dtype}. Choose a value of that type, or a wider dtype."
        )
    return held
