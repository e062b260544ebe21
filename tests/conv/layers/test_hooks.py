"""Every module that owns parameters is called, so what is built on hooks works."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from lswm_kernels._core.tensors import relative_error
from tests.conv.layers.oracle import FP64, every_kind, gradients, make, sequence

every_form = pytest.mark.parametrize(
    "options", [{}, {"kernel": "implicit"}, {"bidirectional": True, "butterfly": True}], ids=str
)


def randomised(kind, options):
    layer = make(kind, 8, **options)
    for name, parameter in layer.named_parameters():
        if "butterfly" in name:
            nn.init.normal_(parameter, std=0.1)
    return layer


def owned(layer):
    return [
        (module, name)
        for module in layer.modules()
        for name, _ in module.named_parameters(recurse=False)
    ]


def run(layer, x):
    """`forward`, and then `prefill` and `step` where the layer has them."""
    if layer.options.bidirectional:
        return layer(x)
    y, cache = layer.prefill(x[:, :-1])
    return torch.cat([layer(x), y, layer.step(x[:, -1], cache)[0][:, None]], 1)


@every_kind
@every_form
def test_every_parameter_can_be_pruned(kind, options):
    layer, loaded, x = randomised(kind, options), randomised(kind, options), sequence(2, 9)
    for each in (layer, loaded):
        for module, name in owned(each):
            prune.random_unstructured(module, name, 0.3)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(2):
        run(layer, x).square().mean().backward()
        optimizer.step()
    loaded.load_state_dict(layer.state_dict())
    y = run(loaded, x)
    for module, name in owned(layer):
        prune.remove(module, name.removesuffix("_orig"))
    assert relative_error(y, run(layer, x)) < FP64
    assert loaded.float()(x.float()).dtype == torch.float32


class Doubled(nn.Module):
    def forward(self, tensor):
        return 2 * tensor


@every_kind
@every_form
def test_every_parameter_can_be_parametrised(kind, options):
    layer, x = randomised(kind, options), sequence(2, 9)
    doubled = copy.deepcopy(layer)
    for module, name in owned(layer):
        parametrize.register_parametrization(module, name, Doubled())
    for parameter in doubled.parameters():
        parameter.detach().mul_(2)
    assert relative_error(run(layer, x), run(doubled, x)) < FP64


@every_kind
@every_form
def test_offloading(kind, options):
    accelerate = pytest.importorskip("accelerate")
    layer, x = randomised(kind, options), sequence(2, 9)
    offloaded = accelerate.cpu_offload(copy.deepcopy(layer), "cpu")
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    assert relative_error(run(offloaded, x), run(layer, x)) < FP64
    if not layer.options.bidirectional:
        with pytest.raises(ValueError, match="Each layer needs its own"):
            offloaded.step(x[:, 0], randomised(kind, options).prefill(x)[1])


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, False, dtype=torch.float64)
        self.up = nn.Linear(2, base.out_features, False, dtype=torch.float64)

    def forward(self, x):
        return self.up(self.down(x)) + self.base(x)


@every_kind
@pytest.mark.parametrize("by_hook", [False, True])
def test_low_rank_adapters_on_the_projections(kind, by_hook):
    layer, x = make(kind), sequence(2, 9).requires_grad_()
    merged = copy.deepcopy(layer)
    for name, linear in list(layer.named_children()):
        if isinstance(linear, nn.Linear):
            adapter = LowRank(linear)
            getattr(merged, name).weight.data += adapter.up.weight @ adapter.down.weight
            if by_hook:
                linear.register_forward_hook(lambda _, x, y, a=adapter: y.add_(a.up(a.down(*x))))
            else:
                setattr(layer, name, adapter)
    y, expected = run(layer, x), run(merged, x)
    assert relative_error(y, expected) < FP64
    assert relative_error(*gradients(y, x), *gradients(expected, x)) < FP64
