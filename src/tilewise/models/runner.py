"""Any model as a function from NumPy arrays to NumPy arrays."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.models.arrays import to_numpy

#: A model's outputs by key, position or field name. A lone array's key is None.
Outputs = dict[Any, np.ndarray]
RAGGED = "For boxes, or anything else that a window may have any number of, use tw.detect."


class Runner:
    #: Batches to start beyond the one whose outputs are awaited.
    ahead = 0

    def __init__(self, model: Callable[[Any], Any]) -> None:
        self.model = model

    @property
    def files(self) -> list[Path]:
        """The file that the model was loaded from, if it is known."""
        return list(getattr(self.model, "_tilewise_files", ()))

    def ready(self) -> AbstractContextManager[Any]:
        """Calls to `start` go inside this, which leaves the model as it was found."""
        return nullcontext()

    def start(self, inputs: Any) -> Callable[[], Outputs]:
        """Call the model. What comes back waits for its outputs, which the next call may overwrite."""
        outputs = as_outputs(self.model(inputs))
        return lambda: outputs

    def call(self, inputs: Any) -> Any:
        """What the model returns, as it is."""
        return self.model(inputs)


def named(result: Any) -> dict[Any, Any]:
    """A model's result as a dict, without its None entries."""
    if isinstance(result, tuple):
        result = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    entries = result.items() if isinstance(result, Mapping) else [(None, result)]
    if not (found := {key: value for key, value in entries if value is not None}):
        raise TypeError(
            f"The model returned {result!r}. It must return an array, or a dict or tuple of arrays."
        )
    return found


def as_outputs(result: Any) -> Outputs:
    outputs = named(result)
    for value in outputs.values():
        shapes = (
            {tuple(item.shape) for item in value if hasattr(item, "shape")} if isinstance(value, list) else ()
        )
        if (
            len(shapes) > 1
            or isinstance(value, Mapping)
            or (isinstance(value, list) and value and isinstance(value[0], Mapping))
        ):
            raise TypeError(
                f"The model must return arrays whose first axis is the batch, not a ragged or nested result. {RAGGED}"
            )
    return {key: returned_array(value) for key, value in outputs.items()}


def returned_array(value: Any) -> np.ndarray:
    """What the user's model or `finish` returned, as an array."""
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind not in "fc":
        if np.ma.is_masked(value):
            warnings.warn(f"The mask of a {value.dtype} output is lost. Use .filled(value).", stacklevel=2)
        value = value.data
    return to_numpy(value)
