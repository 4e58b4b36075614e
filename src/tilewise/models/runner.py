"""Any model as a function from NumPy arrays to NumPy arrays."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

#: A model's outputs by key, position or field name. A lone array's key is None.
Outputs = dict[Any, np.ndarray]


class Runner:
    #: Batches to start beyond the one whose outputs are awaited.
    ahead = 0

    def __init__(self, model: Callable[[Any], Any]) -> None:
        self.model = model

    def ready(self) -> AbstractContextManager[Any]:
        """Calls to `start` go inside this, which leaves the model as it was found."""
        return nullcontext()

    def start(self, inputs: Any) -> Callable[[], Outputs]:
        """Call the model. What comes back waits for its outputs, which the next call may overwrite."""
        outputs = as_outputs(self.model(inputs))
        return lambda: outputs


def as_runner(model: Any, device: Any) -> Runner:
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from tilewise.models.torch import torch_runner

        return torch_runner(model, device)
    if not callable(model):
        raise TypeError(f"model must be a function or a torch.nn.Module, not a {type(model).__name__}.")
    if device is not None:
        raise ValueError(
            f"device={device!r} applies only to a torch.nn.Module. A function moves its own input."
        )
    return Runner(model)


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
    return {key: to_numpy(value) for key, value in named(result).items()}


def to_numpy(value: Any) -> np.ndarray:
    if "torch" in sys.modules and isinstance(value, (torch := sys.modules["torch"]).Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if np.ma.is_masked(value) and value.dtype.kind == "f":
        return value.filled(np.nan)
    return np.asarray(value)
