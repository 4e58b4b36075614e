"""The runner for a user's model. torch is imported only for a model that came from it."""

import sys
from typing import Any

from tilewise.models.runner import Runner


def as_runner(model: Any, device: Any) -> Runner:
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from tilewise.models.torch import torch_runner

        return torch_runner(model, device)
    if not callable(model):
        raise TypeError(f"model must be a function or a torch.nn.Module, not a {type(model).__name__}.")
    if device is not None:
        raise ValueError(f"device={device!r} is only for a torch.nn.Module. A function moves its own input.")
    return Runner(model)
