import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn.utils import prune

import tilewise as tw
from tilewise.models.files import FileRunner
from tilewise.models.torch import torch_runner
from tilewise.runtime.shipping import pack

CELLS = np.random.default_rng(0).random((1, 16, 24), "f4")
WINDOWS = tw.windows(CELLS, (8, 8))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def test_a_frozen_model():
    net = torch.nn.Conv2d(1, 2, 1).eval()
    np.testing.assert_allclose(
        tw.predict(torch.jit.freeze(torch.jit.script(net)), WINDOWS), tw.predict(net, WINDOWS), atol=1e-6
    )


@pytest.mark.parametrize(
    "change", [torch.nn.utils.weight_norm, lambda net: prune.l1_unstructured(net, "weight", 1)]
)
def test_computed_weights_move_to_another_device(change):
    net = change(torch.nn.Conv2d(1, 2, 1))
    assert torch_runner(net, "meta").begin(CELLS[None])().is_meta and not net.weight.is_meta


def test_float64_is_narrowed_before_it_travels(monkeypatch):
    runner, sent = torch_runner(torch.nn.Conv2d(1, 2, 1), None), []
    monkeypatch.setattr(runner, "_upload", lambda tensor, dtype: sent.append(dtype) or tensor.to(dtype))
    for dtype in ("f8", "u1"):
        runner.begin(CELLS[None].astype(dtype))
    assert sent == [torch.float32, torch.uint8]


class Half(torch.nn.Module):
    def __init__(self, squeeze):
        super().__init__()
        self.weight, self.squeeze = torch.nn.Parameter(torch.ones(3, 1, 1, dtype=torch.float16)), squeeze

    def forward(self, batch):
        return (batch * self.weight).squeeze() if self.squeeze else batch * self.weight


@pytest.mark.parametrize("squeeze", [False, True])
def test_an_exported_model_gets_its_inputs_type_and_its_batch_axis_back(tmp_path, squeeze):
    torch.export.save(torch.export.export(Half(squeeze), (torch.zeros(1, 1, 8, 8),)), tmp_path / "a.pt2")
    np.testing.assert_array_equal(tw.predict(tmp_path / "a.pt2", WINDOWS), CELLS.repeat(3, 0), strict=True)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("tensorrt:1", ["Tensorrt", "CUDA"]),
        ("coreml", ["CoreML"]),
        ("OpenVINO", ["OpenVINO"]),
        ("cuda", ["CUDA"]),
    ],
)
def test_every_onnx_provider_can_be_chosen(monkeypatch, tmp_path, device, expected):
    names, asked = (
        [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CoreML", "OpenVINO", "CPU")],
        [],
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *_, providers: asked.extend(providers) or 1 / 0
    )
    model = FileRunner(tmp_path / "a.onnx", device)
    with pytest.raises(ValueError, match="division by zero"):
        model.start(CELLS)
    assert [name.removesuffix("ExecutionProvider") for name, _ in asked] == expected
    assert pack(model, "It")[3] == ("CUDA" in expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_pinned_and_expanded_inputs_under_a_default_device():
    net, buffer = torch.nn.Conv2d(3, 2, 1), torch.empty(1, 1, 8, 8, dtype=torch.float64, pin_memory=True)

    def prepare(batch):
        return buffer.copy_(torch.from_numpy(batch.data)).expand(-1, 3, -1, -1)

    expected = tw.predict(net, WINDOWS, prepare=prepare, batch_size=1)
    with torch.device("cuda"):
        np.testing.assert_allclose(
            tw.predict(net, WINDOWS, prepare=prepare, batch_size=1, device="cuda"), expected, atol=1e-3
        )
