"""The `samples` argument of `transform`."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from tilewise.jobs.table.schema import MAX_DEPTH, Field, Fields, nest


class TypedSamples:
    """Samples that know their own fields."""

    _fields: Fields

    @property
    def schema(self) -> dict[str, Any]:
        """A nested dict with a `Field` for each column."""
        return nest(self._fields)


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a library that we do not import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def check_samples(samples: Any) -> Any:
    """`samples`, or the same samples in a container that counts from zero."""
    if isinstance(samples, str | bytes | os.PathLike):
        raise TypeError(
            f"samples must be a sequence or an iterable, not the single value {samples!r}. "
            "For files, pass sorted(Path(folder).glob(pattern)); for a stored table, tw.Table(path)."
        )
    if isinstance(samples, Mapping):
        raise TypeError(
            f"samples is a dict, with keys such as {list(samples)[:3]}. Pass one of its values (a split), or "
            "list(samples.items())."
        )
    if isinstance(samples, set | frozenset):
        raise TypeError("samples is a set, whose order differs from run to run. Pass sorted(samples).")
    if is_a(samples, "pandas", "DataFrame"):
        raise TypeError(
            'samples is a DataFrame, which iterates over its columns. Pass samples.to_dict("records").'
        )
    if is_a(samples, "pandas", "Series"):
        return samples.array
    if not (isinstance(samples, Iterable) or indexable(samples)):
        raise TypeError(f"samples must be a sequence or an iterable, not {type(samples).__name__}.")
    return samples


def indexable(samples: Any) -> bool:
    """Whether workers can fetch `samples[i]` themselves."""
    if isinstance(samples, deque) or is_a(samples, "torch.utils.data", "IterableDataset"):
        return False
    return isinstance(samples, Sized) and hasattr(samples, "__getitem__")


def fetch(samples: Any, start: int, stop: int) -> Sequence[Any]:
    """Several samples at once, for a container that is faster that way; else an empty list."""
    if type(samples) in (list, tuple):
        return samples[start:stop]
    if callable(getattr(samples, "__getitems__", None)):  # PyTorch's protocol, which others follow too.
        found = samples.__getitems__(list(range(start, stop)))
        if isinstance(found, list) and len(found) == stop - start:
            return found
    return []


def field_hints(samples: Any) -> Fields:
    """What a Hugging Face dataset declares that its first row cannot show: class names and ragged lists."""
    known = is_a(samples, "datasets", "Dataset") or is_a(samples, "datasets", "IterableDataset")
    return _hints(samples.features or {}, "") if known else {}


def _hints(features: Mapping[str, Any], prefix: str) -> Fields:
    hints: Fields = {}
    for key, feature in features.items():
        shape: list[int | None] = []
        while hasattr(feature, "feature"):
            length = getattr(feature, "length", -1)
            shape, feature = [*shape, None if length < 0 else length], feature.feature
        if isinstance(feature, Mapping):
            hints |= {} if shape else _hints(feature, f"{prefix}{key}/")
        elif is_a(feature, "datasets", "ClassLabel"):
            hints[prefix + key] = Field("int64", shape, names=feature.names)
        elif is_a(feature, "datasets", "Value") and feature.dtype.startswith(
            ("int", "uint", "float", "bool")
        ):
            hints[prefix + key] = Field(feature.dtype, shape)
        elif is_a(feature, "datasets", "Value") and feature.dtype.endswith("string"):
            hints[prefix + key] = Field(str, shape)
    return hints


def snapshot(sample: Any, depth: int = 0) -> tuple[Any, int]:
    """A copy of what a stream may overwrite before its sample is used, and about how many bytes that holds."""
    kind = type(sample)
    if kind is np.ndarray or kind is bytearray:
        return sample.copy(), getattr(sample, "nbytes", None) or len(sample)
    if kind in (str, bytes):
        return sample, len(sample)
    if kind in (int, float) or depth > MAX_DEPTH:
        return sample, 8
    if isinstance(sample, dict | list | tuple):
        pairs = [snapshot(v, depth + 1) for v in (sample.values() if isinstance(sample, dict) else sample)]
        items, size = [item for item, _ in pairs], sum(size for _, size in pairs)
        if isinstance(sample, dict):
            copied = sample.copy()
            copied.update(zip(sample, items, strict=True))
            return copied, size
        return (
            kind(items) if kind in (list, tuple) else kind._make(items) if hasattr(kind, "_make") else sample
        ), size
    if is_a(sample, "torch", "Tensor"):
        return sample.detach().clone(), sample.nbytes
    if is_a(sample, "PIL.Image", "Image"):
        # The frames of an animation are one object. Other images stay as they are, perhaps not yet decoded.
        size = sample.width * sample.height * len(sample.getbands())
        return (sample.copy() if getattr(sample, "is_animated", False) else sample), size
    return sample, getattr(sample, "nbytes", 64)
