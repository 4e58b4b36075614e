"""Models saved as ONNX or by `torch.export`."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.models.arrays import shape_fits
from tilewise.models.runner import Outputs

#: A model, and its input's shape, with None for each length that is free.
Loaded = tuple[Callable[[np.ndarray], Outputs], list[int | None]]


def _onnx(path: Path, device: str | None) -> Loaded:
    import onnxruntime as runtime

    runtime.disable_telemetry_events()
    kind, _, number = (device or "cpu").partition(":")
    known = {
        name.lower().removesuffix("executionprovider"): name for name in runtime.get_available_providers()
    }
    if (provider := known.get(kind.lower())) is None:
        raise ValueError(f'device="{device}" is not one that this onnxruntime has. Use one of {list(known)}.')
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    # In a worker, this variable holds its share of the cores.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
    # TensorRT leaves the operators that it lacks to CUDA. OpenVINO takes a kind of device, as in openvino:GPU.
    names = [provider, *([known["cuda"]] if kind.lower() == "tensorrt" and "cuda" in known else [])]
    providers = [
        (name, {"device_id" if number.isdigit() else "device_type": number} if number else {})
        for name in names
    ]
    session = runtime.InferenceSession(path, options, providers=providers)
    entry = _only(session.get_inputs())
    name = entry.type.removeprefix("tensor(").removesuffix(")")
    dtype, names = np.dtype("float32" if name == "float" else name), [o.name for o in session.get_outputs()]

    def run(batch: np.ndarray) -> Outputs:
        cast = batch.astype(dtype, casting="same_kind" if dtype.kind == "f" else "safe", copy=False)
        return dict(zip(names, session.run(None, {entry.name: cast}), strict=True))

    return run, [n if isinstance(n, int) else None for n in entry.shape]


def _exported(path: Path, device: str | None) -> Loaded:
    import torch
    from torch.export.passes import move_to_device_pass

    from tilewise.models.torch import torch_runner

    with path.open("rb") as file:
        program = torch.export.load(file)
    name = _only(program.graph_signature.user_inputs)
    example = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    if device is not None:
        program = move_to_device_pass(program, device)
    runner = torch_runner(program.module(), device, example.dtype if example.is_floating_point() else None)

    def run(batch: np.ndarray) -> Outputs:
        if example.is_floating_point():
            return runner.start(batch)()
        wanted = torch.empty(0, dtype=example.dtype, device="cpu").numpy().dtype
        return runner.start(torch.from_numpy(batch.astype(wanted, casting="safe", copy=False)))()

    return run, [n if isinstance(n, int) else None for n in example.shape]


def _only(inputs: Any) -> Any:
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs, not one. Call it from a function of your own")
    return inputs[0]


_LOADERS = {".onnx": _onnx, ".pt2": _exported}
#: The module that each kind of file needs, and the extra that installs it.
NEEDS = {".onnx": ("onnxruntime", "onnx"), ".pt2": ("torch", "torch")}


class FileModel:
    """It gives a batch the channel axis and the batch size that the model was saved with. It pickles by path."""

    def __init__(self, path: Path, device: str | None) -> None:
        self._path, self._device = path, device
        self._tilewise_files = [path]

    @property
    def needs_gpu(self) -> bool:
        return (self._device or "").lower().startswith(("cuda", "tensorrt"))

    def __reduce__(self) -> tuple[Any, ...]:
        return FileModel, (self._path, self._device)

    @cached_property
    def loaded(self) -> Loaded:
        try:
            return _LOADERS[self._path.suffix.lower()](self._path, self._device)
        except Exception as error:
            raise ValueError(f"The model {self._path} cannot be loaded: {error}") from error

    def _with_batch_axis(self, values: np.ndarray, n: int) -> np.ndarray:
        """A model that ends in `squeeze()` loses the axis of a batch of one."""
        if values.shape[:1] == (n,):
            return values
        if n > 1:
            raise ValueError(
                f"{self._path.name} returned {values.shape} for {n} windows. Its first axis must be the batch."
            )
        return values[None]

    def __call__(self, batch: np.ndarray) -> Any:
        run, shape = self.loaded
        batch = batch[:, None] if batch.ndim == len(shape) - 1 else batch
        if shape and not shape_fits(batch.shape, [None, *shape[1:]]):
            raise ValueError(
                f"{self._path.name} takes {tuple(n or 'any' for n in shape[1:])} for each window, not "
                f"{batch.shape[1:]}. Change --size, or rearrange the batch with --prepare."
            )
        step = (shape[0] if shape else None) or len(batch)
        parts = []
        for at in range(0, len(batch), step):
            some = batch[at : at + step]
            found = run(some if len(some) == step else np.resize(some, (step, *batch.shape[1:])))
            parts.append({key: self._with_batch_axis(values, step) for key, values in found.items()})
        outputs = {key: np.concatenate([part[key] for part in parts])[: len(batch)] for key in parts[0]}
        return outputs if len(outputs) > 1 else outputs.popitem()[1]
