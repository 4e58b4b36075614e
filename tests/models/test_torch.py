"""`predict` with a `torch.nn.Module`."""

import numpy as np
import pytest
import torch

import tilewise as tw

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=cuda)])


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout())


@devices
@pytest.mark.parametrize(
    ("dtype", "kind"), [("u1", torch.float32), ("u2", torch.float64), (">f8", torch.float32)]
)
def test_a_module_gives_its_whole_array_result_and_is_left_as_found(device, dtype, kind):
    data, net = np.random.default_rng(0).integers(0, 9, (3, 50, 61)).astype(dtype), network().to(kind)
    net[0].eval()
    state = {key: value.clone() for key, value in net.state_dict().items()}
    result = tw.predict(net, tw.windows(data, (16, 16), halo=1, pad=0), device=device, batch_size=3)
    assert [module.training for module in net.modules()] == [True, False, True, True]
    torch.testing.assert_close(dict(net.state_dict()), state, rtol=0, atol=0)
    whole = net.eval()(torch.tensor(np.pad(data.astype(float), [(0, 0), (1, 1), (1, 1)]), dtype=kind)[None])
    tolerance = 1e-2 if device else 1e-5  # GPUs convolve in TF32.
    torch.testing.assert_close(torch.from_numpy(result), whole[0].detach(), rtol=0, atol=tolerance)


@devices
def test_dicts_go_in_and_out_in_inference_mode(device):
    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("reused", torch.zeros(2, 8, 8, dtype=torch.bfloat16))

        def forward(self, x):
            assert torch.is_inference_mode_enabled() and x["a"].device == self.reused.device
            return {"sum": self.reused.copy_(x["a"] + x["b"]), "loss": None}

    a, b = np.random.default_rng(0).integers(0, 50, (2, 32, 32), "u1")
    result = tw.predict(Sum(), tw.windows({"a": a, "b": b}, 8), batch_size=2, device=device)
    np.testing.assert_array_equal(result["sum"], (a + b).astype("f4"), strict=True)


@cuda
def test_integers_reach_the_gpu_unconverted_through_pinned_memory(monkeypatch):
    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self.dtype) or pin(self))
    tw.predict(network().cuda(), tw.windows(np.zeros((3, 32, 32), "u1"), (16, 16), halo=1), batch_size=2)
    assert pinned == [torch.uint8] * 2


def test_a_failing_module_gets_its_mode_back():
    net = network()
    with pytest.raises(RuntimeError, match="channels"):
        tw.predict(net, tw.windows(np.zeros((2, 16, 16)), (8, 8)))
    assert net.training


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_an_absent_device_is_refused(device):
    with pytest.raises(ValueError, match=device):
        tw.predict(network(), tw.windows(np.zeros((3, 16, 16)), (8, 8)), device=device)
