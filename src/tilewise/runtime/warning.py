"""Warnings that point at the user's own line, and hiding those that are not for users."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn_user(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def ignoring(message: str = "", category: type[Warning] = Warning, action: str = "ignore") -> Iterator[None]:
    """Hide another library's warnings whose text starts with the pattern `message`, or take another `action`.

    `warnings.catch_warnings` puts back a copy of all filters, which undoes what other threads did meanwhile.
    """
    filters: Any = warnings.filters
    entry = (action, re.compile(message, re.IGNORECASE), category, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)
