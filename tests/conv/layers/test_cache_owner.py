"""A cache is refused after changes that leave no count of writes, and a step never waits."""

import copy
import weakref

import pytest
import torch
from torch import nn

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers import cache as origin
from tests.conv.layers.oracle import FP32, FP64, every_kind, formula, make, sequence


def assigned(layer):
    layer.load_state_dict({k: v.clone() for k, v in layer.state_dict().items()}, assign=True)
    return layer


# Each leaves the layer with tensors that were made in inference mode.
WAYS = {
    "built": lambda layer: make("h3"),
    "cast": lambda layer: layer.float().double(),
    "copied": copy.deepcopy,
    "assigned": assigned,
}
CHANGES = {
    "one tap": lambda layer: layer.key_conv.kernel.weight[3, 17].add_(1e-9),
    "the projection": lambda layer: layer.load_state_dict(
        {"qkv.weight": -layer.qkv.weight}, strict=False
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("referenced", [False, True])
def test_in_inference_mode(way, change, referenced, monkeypatch):
    """torch will not swap a tensor that has a weak reference, as a compiled layer's have."""
    layer, x = make("h3"), sequence(2, 4)
    with torch.inference_mode():
        layer = WAYS[way](layer)
        parameters = list(layer.parameters())
        references = [weakref.ref(each) for each in parameters if referenced]
        _, cache = layer.prefill(x[:, :3])
        with monkeypatch.context() as patch:
            if not references:
                patch.delattr(origin, "_checksum")
            y_t, cache = layer.step(x[:, 3], cache)
        assert relative_error(y_t, formula(layer, x)[:, 3]) < FP64
        assert all(a is b for a, b in zip(parameters, layer.parameters(), strict=True))
        CHANGES[change](layer)
        with pytest.raises(ValueError, match="weights have changed"):
            layer.step(x[:, 0], cache)


class Adapter(nn.Module):
    """Switched as peft switches LoRA: by a flag, a list of names or a dict of factors."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, copy.deepcopy(base)
        self.disabled, self.active, self.scaling = False, ["a"], {"a": 1.0, "b": 0.5}
        self.calls, self.inputs = 0, []

    def forward(self, x):
        self.calls += 1
        self.inputs.append(x)
        factor = 0 if self.disabled else sum(self.scaling[name] for name in self.active)
        return self.base(x) + factor * self.extra(x)


@pytest.mark.parametrize(
    "switch", [{"disabled": True}, {"active": ["b"]}, {"scaling": {"a": 2.0, "b": 0.5}}], ids=str
)
@torch.no_grad()
def test_an_adapter_that_was_switched(switch):
    layer, x = make("h3"), sequence(2, 5)
    layer.qkv = Adapter(layer.qkv)
    _, cache = layer.step(x[:, 3], layer.prefill(x[:, :3])[1])
    before = {name: getattr(layer.qkv, name) for name in switch}
    vars(layer.qkv).update(switch)
    with pytest.raises(ValueError, match="an adapter was switched"):
        layer.step(x[:, 4], cache)
    vars(layer.qkv).update(before)
    assert relative_error(layer.step(x[:, 4], cache)[0], layer(x)[:, 4]) < FP64


@every_kind
@torch.no_grad()
def test_a_step_reads_no_value_from_a_gpu(kind, monkeypatch):
    """With `is_cpu` false, the layer takes a GPU's path, and any read would be a wait."""
    layer, x = make(kind), sequence(2, 9)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        _, cache = layer.prefill(x[:, :8])
    with monkeypatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(torch.Tensor, "is_cpu", False)
        patch.setattr(origin, "assert_on_device", lambda agrees, _: verdicts.append(agrees))
        verdicts = []
        y_t, _ = layer.step(x[:, 8], cache)
        for parameter in layer.parameters():
            parameter.data.neg_()
        layer.step(x[:, 8], cache)
    assert not {"aten::item", "aten::equal"} & {event.name for event in profile.events()}
    assert verdicts == [True, False]
    for parameter in layer.parameters():
        parameter.neg_()
    assert relative_error(y_t, formula(layer, x)[:, 8]) < FP64


@pytest.mark.gpu
@every_kind
@torch.no_grad()
def test_steps_never_wait_for_a_real_gpu(kind):
    layer, x = make(kind, 70, torch.float32).cuda(), sequence(2, 70, torch.float32).cuda()
    _, start = layer.prefill(x)
    try:
        for mode in ("default", "error"):  # the first pass compiles the kernels
            torch.cuda.set_sync_debug_mode(mode)
            cache = start
            for x_t in x.unbind(1):
                y_t, cache = layer.step(x_t, cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(y_t, layer(torch.cat([x, x], 1))[:, -1]) < FP32
