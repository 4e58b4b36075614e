"""Running a `torch.nn.Module`, on the CPU or a GPU."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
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
        if not there or wanted in there:
            return self.model
        # weight_norm and pruning leave a computed weight on a module, which cannot be copied with its graph.
        held = (value for module in self.model.modules() for value in vars(module).values())
        computed = {
            id(t): t.detach().to(wanted) for t in held if isinstance(t, torch.Tensor) and not t.is_leaf
        }
        return copy.deepcopy(self.model, computed).to(wanted)

    @property
    def needs_gpu(self) -> bool:
        return bool(self._device.type == "cuda")

    @contextmanager
    def ready(self) -> Iterator[None]:
        modes = [
            (module, module.training) for module in self._module.modules() if hasattr(module, "training")
        ]
        if not modes:  # A frozen TorchScript module has no modes.
            yield
            return
        try:
            with suppress(NotImplementedError):  # An exported program's mode is fixed.
                self._module.eval()
            yield
        finally:
            with suppress(NotImplementedError):
                self._module.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def _upload(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(dtype).to(self._device)

    def _input(self, value: Any, _: object) -> Any:
        """Arrays and floats get the model's type. An integer tensor is meant so, and stays."""
        if not isinstance(value, np.ndarray | torch.Tensor):
            return value
        is_array = isinstance(value, np.ndarray)
        tensor: Any = torch.from_numpy(np.require(value, requirements=["C", "W"])) if is_array else value
        if tensor.is_floating_point():
            wanted = self._dtype or (torch.float32 if self._device.type == "mps" else tensor.dtype)
        elif is_array and not tensor.is_complex():
            wanted = self._dtype or torch.get_default_dtype()
        else:
            wanted = tensor.dtype
        # The narrower type travels. Apple's GPUs have no float64 at all.
        return self._upload(tensor, wanted if wanted.itemsize < tensor.dtype.itemsize else tensor.dtype).to(
            wanted
        )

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
    def _streams(self) -> Callable[[str, Any], Any]:
        """By direction and device."""
        return cache(lambda direction, device: torch.cuda.Stream(device))

    def _upload(self, tensor: Any, dtype: Any) -> Any:
        if tensor.is_cuda:
            return tensor.to(self._device, dtype)
        # Always a copy: a buffer that the caller has pinned may be filled again while it is still going up.
        pinned = _pinned(tensor.shape, dtype).copy_(tensor)
        up, compute = self._streams("up", self._device), torch.cuda.current_stream(self._device)
        with torch.cuda.stream(up):
            tensor = pinned.to(self._device, non_blocking=True)
        compute.wait_stream(up)
        tensor.record_stream(compute)
        return tensor

    def _download(self, tensor: Any, arrivals: list[Any]) -> Any:
        """It adds to `arrivals` the event to wait for."""
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
            return copy.deepcopy(tensor)
        # A copy, since the model may write its next output to the same buffer.
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        tensor = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        down = self._streams("down", tensor.device)
        down.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(down)
        with torch.cuda.stream(down):
            pinned = _pinned(tensor.shape, dtype).copy_(tensor, non_blocking=True)
        arrivals.append(down.record_event())
        return pinned

    def start(self, inputs: Any) -> Callable[[], Outputs]:
        arrivals: list[Any] = []
        with torch.inference_mode(), torch.cuda.device(self._device):
            outputs = {key: self._download(value, arrivals) for key, value in self._call(inputs).items()}

        def wait() -> Outputs:
            for event in arrivals:
                event.synchronize()
            return as_outputs(outputs)

        return wait


def _pinned(shape: Any, dtype: Any) -> Any:
    """The device is named, since the default one may be a GPU."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def torch_runner(model: Any, device: Any, dtype: Any = None) -> TorchRunner:
    """`dtype` is for the input's floats, if it is not that of the weights."""
    tensors = list(chain(model.parameters(), model.buffers()))
    dtype = dtype or next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    try:
        chosen = torch.device(device if device is not None else tensors[0].device if tensors else "cpu")
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is unknown: {error}") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f'device={device!r}, but torch sees {torch.cuda.device_count()} CUDA devices. Use device="cpu".'
        )
    return (CudaRunner if chosen.type == "cuda" else TorchRunner)(model, chosen, dtype)
