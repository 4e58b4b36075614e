"""Numbers that must fit a dtype."""

from typing import Any

import numpy as np


def fitting_value(name: str, value: Any, dtype: np.dtype) -> Any:
    """`value` as a scalar of `dtype`. Floats may round; nothing may wrap, overflow or lose a fraction."""
    try:
        if dtype.kind in "biu":
            fits = dtype.type(int(value)).item() == value
        else:
            with np.errstate(over="raise"):
                fits = not dtype.hasobject and not isinstance(value, str) and np.array(value, dtype).ndim == 0
    except (ArithmeticError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"{name}={value!r} does not fit {dtype}. Choose a value of that type, or a wider dtype."
        )
    return np.array(value, dtype)[()]
