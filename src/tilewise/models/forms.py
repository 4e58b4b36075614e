"""Faster forms of a network, by torch's own passes. Each is given a copy in eval mode, and an example of its input."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tilewise.models.arrays import leaves, map_leaves
from tilewise.models.onnx import onnx_session
from tilewise.runtime.warning import ignoring

Network = Callable[[Any], Any]
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _channels_last(module: Any, example: Any) -> Network:
    # Convolutions follow the layout of their weights. `Module.to` refuses a network that has both kinds.
    for weight in module.parameters():
        if weight.ndim in _CHANNELS_LAST:
            weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.ndim])
    return module


def _folded(module: Any, example: Any) -> Network:
    """Batch norm joins the convolution before it, and a ReLU overwrites a result that nothing else reads."""
    with ignoring(category=DeprecationWarning):
        from torch.fx.experimental.optimization import fuse

    fused: Any = fuse(module, inplace=True)

    def calls(node: Any, kinds: Any) -> bool:
        return getattr(node, "op", "") == "call_module" and isinstance(
            fused.get_submodule(node.target), kinds
        )

    for node in fused.graph.nodes:
        if calls(node, torch.nn.ReLU) and calls(node.args[0], _CONVOLUTIONS) and len(node.args[0].users) == 1:
            node.op, node.target = "call_function", torch.relu_
    fused.recompile()
    return _channels_last(fused, example)


@contextmanager
def _tracing() -> Iterator[None]:
    """A trace that has fixed a size or a branch would be wrong for other windows, so that warning is an error."""
    with ignoring(), ignoring(category=torch.jit.TracerWarning, action="error"):
        yield


def _frozen(module: Any, example: Any) -> Network:
    """It keeps activations in oneDNN's blocked layout, which is the fastest for volumes on many CPUs."""
    with _tracing():
        traced = torch.jit.trace(module, (example,), check_trace=False, strict=False)
        frozen = torch.jit.optimize_for_inference(torch.jit.freeze(traced))

    def run(inputs: Any) -> Any:
        with torch.jit.optimized_execution(False):  # Its profiling would slow the first calls at each size.
            return frozen(inputs)

    return run


def _onnxruntime(module: Any, example: Any) -> Network:
    file, free = io.BytesIO(), {"x": [axis for axis in range(example.ndim) if axis != 1]}
    with _tracing():
        torch.onnx.export(module, (example,), file, dynamo=False, input_names=["x"], dynamic_axes=free)
    nesting, sessions = module(example), dict[Any, Any]()

    def run(inputs: Any) -> Any:
        # A session keeps the memory that it has worked in, and for another size would take more beside that.
        if (size := inputs.shape[1:]) not in sessions:
            sessions.clear()
            sessions[size] = onnx_session(file.getvalue(), None)
        found = sessions[size].run(None, {"x": inputs.numpy()})
        if len(found) != len(leaves(nesting)):
            raise ValueError("Not all of its outputs are tensors.")
        outputs = iter(found)
        return map_leaves(lambda *_: next(outputs), nesting)

    return run


def _compiled(module: Any, example: Any) -> Network:
    compiled = torch.compile(_channels_last(module, example))

    def run(inputs: Any) -> Any:
        with ignoring():
            return compiled(inputs)

    return run


class Kind(NamedTuple):
    make: Callable[[Any, Any], Network]
    #: It is tried for a job of at least so many seconds: several times what making it takes.
    repaid_after: float
    on_gpu: bool = True


#: In the order in which they are tried.
FORMS = {
    "folded": Kind(_folded, 0),
    "channels last": Kind(_channels_last, 0),
    "frozen": Kind(_frozen, 4, on_gpu=False),
    "onnxruntime": Kind(_onnxruntime, 4, on_gpu=False),
    "compiled": Kind(_compiled, 600),
}
