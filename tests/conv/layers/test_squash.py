"""Squash follows its buffer, however that was set and on whichever path the layer runs."""

import pytest
import torch

from lswm_kernels import LongConv
from tests.conv.layers.oracle import make


def taps_and_gradient(kernel):
    taps = kernel()
    return taps, *torch.autograd.grad(taps.sum(), kernel.weight)


SETTERS = {
    "load_state_dict": lambda kernel, value: kernel.load_state_dict({"squash": value}, False),
    "in place": lambda kernel, value: kernel.squash.copy_(value),
    "replaced": lambda kernel, value: setattr(kernel, "squash", value),
}


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.parametrize(("before", "after"), [(0, 0.1), (0.1, 0)])
@pytest.mark.parametrize("on_a_cpu", [True, False])
def test_the_buffer_decides(setter, before, after, on_a_cpu, monkeypatch):
    kernel, expected = (make("longconv", squash=each).conv.kernel for each in (before, after))
    with torch.no_grad():
        expected.weight[:, -1] = 0
        kernel.weight.copy_(expected.weight)
    SETTERS[setter](kernel, torch.tensor(after, dtype=torch.float64))
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_a_cpu)
    with torch.profiler.profile() as profile:
        results = taps_and_gradient(kernel)
    assert all(map(torch.equal, results, taps_and_gradient(expected)))
    names = {event.name for event in profile.events()}
    assert on_a_cpu or "aten::item" not in names
    assert ("aten::clamp" in names) == (not on_a_cpu and setter != "load_state_dict")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_casts_and_checkpoints_keep_the_threshold_as_it_was_typed(dtype):
    layer, loaded = LongConv(2, 8, squash=0.003).to(dtype), LongConv(2, 8, dtype=dtype)
    loaded.load_state_dict(layer.state_dict())
    assert layer.double().conv.kernel.squash == loaded.double().conv.kernel.squash == 0.003
    assert "squash=0.003," in repr(loaded)
