"""The one way that kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def kernel(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorate `fn` to compile on first use, release the GIL and stay cached on disk.

    `parallel=True` is never used: it aborts in a forked child, and DataLoader workers are forked.
    """
    if fn is None:
        return partial(kernel, **options)
    jit = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    try:
        return jit(cache=True)(fn)
    except RuntimeError:  # Neither the install folder nor the user's cache folder can be written.
        return jit()(fn)
