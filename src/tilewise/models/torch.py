"""Running a `torch.nn.Module`, on the CPU or a GPU."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from tilewise.models.arrays import map_leaves
from tilewise.models.runner import Outputs, Runner, as_outputs, named


class TorchRunner(Runner):
    model: Any

    def __init__(self, model: Any, device: Any, dtype: Any) -> None:
        super().__init__(model)
        self._device, self._dtype = device, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._device, self._dtype)

    @cached_property
    def _module(self) -> Any:
        """The model, or a copy of it on the device: moving the user's own would disturb its optimiser."""
        there = {tensor.device for tensor in chain(self.model.parameters(), self.model.buffers())}
        wanted = torch.empty(0, device=self._device).device
        return self.model if not there or wanted in there else copy.deepcopy(self.model).to(wanted)

    @contextmanager
    def ready(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._module.modules()]
        try:
            with suppress(NotImplementedError):  # An exported program's mode is fixed.
                self._module.eval()
            yield
        finally:
            with suppress(NotImplementedError):
                self._module.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def _upload(self, tensor: Any) -> Any:
        return tensor.to(self._device)

    def _input(self, value: Any, _: object) -> Any:
        """Integers travel as they are, and are converted on the device. An integer tensor is meant so, and stays."""
        if isinstance(value, np.ndarray):
            tensor = self._upload(torch.from_numpy(np.require(value, requirements=["C", "W"])))
        elif isinstance(value, torch.Tensor):
            tensor = self._upload(value)
        else:
            return value
        if tensor.is_floating_point():
            return tensor.to(self._dtype or tensor.dtype)
        converts = isinstance(value, np.ndarray) and not tensor.is_complex()
        return tensor.to(self._dtype or torch.get_default_dtype()) if converts else tensor

    def call(self, inputs: Any) -> Any:
        with torch.inference_mode():
            return self._module(
                map_leaves(self._input, inputs, lambda v: isinstance(v, Mapping) or type(v) in (tuple, list))
            )

    def _call(self, inputs: Any) -> dict[Any, Any]:
        result = self.call(inputs)
        return named(tuple(result) if isinstance(result, list) else result)

    def start(self, inputs: Any) -> Callable[[], Outputs]:
        with torch.inference_mode():
            outputs = as_outputs(self._call(inputs))
        return lambda: outputs


class CudaRunner(TorchRunner):
    """Copies go through pinned memory on streams of their own, so both overlap the model on another batch."""

    ahead = 1

    @cached_property
    def _streams(self) -> tuple[Any, Any]:
        return torch.cuda.Stream(self._device), torch.cuda.Stream(self._device)

    def _upload(self, tensor: Any) -> Any:
        if tensor.is_cuda:
            return tensor.to(self._device)
        up, compute = self._streams[0], torch.cuda.current_stream(self._device)
        with torch.cuda.stream(up):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        compute.wait_stream(up)
        tensor.record_stream(compute)
        return tensor

    def _download(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
            return copy.deepcopy(tensor)
        # A copy, since the model may write its next output to the same buffer.
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        tensor = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        down = self._streams[1]
        down.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(down)
        with torch.cuda.stream(down):
            return torch.empty(tensor.shape, dtype=dtype, pin_memory=True).copy_(tensor, non_blocking=True)

    def start(self, inputs: Any) -> Callable[[], Outputs]:
        with torch.inference_mode(), torch.cuda.device(self._device):
            outputs = {key: self._download(value) for key, value in self._call(inputs).items()}
            arrived = self._streams[1].record_event()

        def wait() -> Outputs:
            arrived.synchronize()
            return as_outputs(outputs)

        return wait


def torch_runner(model: Any, device: Any) -> TorchRunner:
    tensors = list(chain(model.parameters(), model.buffers()))
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    try:
        chosen = torch.device(device if device is not None else tensors[0].device if tensors else "cpu")
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is unknown: {error}") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f'device={device!r}, but torch sees {torch.cuda.device_count()} CUDA devices. Use device="cpu".'
        )
    return (CudaRunner if chosen.type == "cuda" else TorchRunner)(model, chosen, dtype)
