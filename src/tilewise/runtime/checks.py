"""Checking plain arguments: choices, values by dimension, sizes, and numbers that must fit a dtype."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from tilewise.runtime.budget import format_size

# Asking the system takes longer than cutting a small batch.
_SURELY_FITS = 2**26


class TooLarge(ValueError, MemoryError):
    """An argument past one of the limits in the manual."""


def require_at_most(size: float, most: int, what: str, fix: str, unit: str = "") -> None:
    """The one check of sizes. `what` names the argument, and is followed by `size` in the message."""
    if not size <= most:
        found, limit = (
            format_size(n) if unit == "bytes" else f"{n:,.12g} {unit}".strip() for n in (size, most)
        )
        raise TooLarge(f"{what} {found}, and the most is {limit}. {fix}")


def require_fits(size: int, what: str, fix: str) -> None:
    """Refuse an allocation larger than the machine, which the kernel would grant and later kill."""
    if size > _SURELY_FITS:
        total = psutil.virtual_memory().total
        require_at_most(size, total, f"{what} needs", f"That is all that this machine has. {fix}", "bytes")


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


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


def rounded(block: np.ndarray, dtype: np.dtype, missing: list[np.ndarray], fix: str) -> np.ndarray:
    """Whole numbers that fit the dtype, with 0 where any of `missing` is true. NaN joins `missing`.

    `fix` is for the error, and may have two fields for the dtype's limits.
    """
    block = np.rint(block.real) if block.dtype.kind in "fc" else block.copy()
    if block.dtype.kind == "f" and (spoiled := np.isnan(block)).any():
        missing.append(spoiled)
    for cells in missing:
        np.copyto(block, 0, where=cells, casting="unsafe")
    if dtype.kind != "b" and block.size:
        limits, low, high = np.iinfo(dtype), block.min().item(), block.max().item()
        if low < limits.min or high > limits.max:
            raise OverflowError(
                f"The result has values from {low} to {high}, which do not fit {dtype}. Use a wider dtype, "
                f"or {fix.format(limits.min, limits.max)}."
            )
    return block
