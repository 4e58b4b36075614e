"""Numbers that must fit a dtype."""

from typing import Any

import numpy as np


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
