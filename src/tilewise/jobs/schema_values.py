"""Turning users' values into arrays, without changing them."""

import sys
from typing import Any

import numpy as np


def as_array(value: Any) -> np.ndarray:
    """An array, tensor, image or nested list as a NumPy array, which may share its memory."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds all of its values.
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked entries, and the mask would be lost. Use its .filled(value).")
    return np.asarray(value)
