"""`LSWM` under what PyTorch does to parameters: hooks, pruning, loading and the meta device."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lswm_kernels import LSWM
from lswm_kernels._core.tensors import relative_error

PLAIN = {"init": "published", "residual": False, "input_limit": None, "output_gain": 1}
REWRITES = {
    "prune": lambda cell: prune.l1_unstructured(cell, "weight", 0.5),
    "prune_bias": lambda cell: prune.random_unstructured(cell, "bias", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "parametrization": parametrizations.weight_norm,
}


def same(a, b, x):
    return torch.equal(a(x)[0], b(x)[0])


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
@pytest.mark.parametrize("both", [False, True])
def test_rewritten_parameters_train_and_load(rewrite, both):
    def build():
        layer = LSWM(3, 4, 2, bidirectional=both)
        for cell in layer.cells:
            rewrite(cell)
        return layer

    layer, x = build(), torch.randn(2, 5, 3)
    optimizer, losses = torch.optim.SGD(layer.parameters(), 0.001), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(layer(x)[0].square().sum())
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[0] and all(p.grad.any() for p in layer.parameters())
    loaded = build()
    loaded.load_state_dict(layer.state_dict())
    assert same(loaded, layer, x)
    assert relative_error(layer(x)[0], loaded.double()(x.double())[0]) < 1e-5


@pytest.mark.parametrize("resets", [None, torch.ones(2, 1, dtype=torch.bool)])
@pytest.mark.parametrize("both", [False, True])
@torch.no_grad()
def test_each_cell_is_called_once_and_returns_its_own_output(both, resets):
    layer, seen = LSWM(3, 4, 2, bidirectional=both, output_gain=1), {}
    for cell in layer.cells:
        cell.register_forward_hook(lambda m, _, output: seen.setdefault(m, []).append(output[0]))
    _, state = layer(torch.randn(2, 1, 3), layer.initial_state(2), resets=resets)
    for cell, h in zip(layer.cells, state.h, strict=True):
        (y,) = seen[cell]
        assert torch.equal(y[:, 0], h)


@pytest.mark.parametrize("way", ["reset_parameters", "own_loop", "load", "assign"])
def test_built_on_the_meta_device(way):
    layer, x = LSWM(3, 4, 2, input_limit=0.7), torch.randn(2, 5, 3)
    with torch.device("meta"):
        late = LSWM(3, 4, 2, input_limit=0.7)
        assert late(x.to("meta"))[0].shape == (2, 5, 4)
    if way != "assign":
        late.to_empty(device="cpu")
    if way == "reset_parameters":
        for tensor in late.state_dict().values():
            tensor.fill_(torch.nan)
        late.reset_parameters()
        assert late(x)[0].isfinite().all()
    if way in ("load", "assign"):
        late.load_state_dict(layer.state_dict(), assign=way == "assign")
    else:
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(layer.parameters()), late.parameters()
        )
    assert same(late, layer, x)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("options", [PLAIN, *({name: PLAIN[name]} for name in PLAIN)], ids=str)
def test_a_checkpoint_turns_off_the_features_that_it_lacks(options, assign):
    stored, x = LSWM(3, 4, 2, bidirectional=True, **options), torch.randn(2, 5, 3)
    layer = LSWM(3, 4, 2, bidirectional=True, device="meta" if assign else "cpu")
    layer.load_state_dict(stored.state_dict(), assign=assign)
    assert relative_error(layer(x)[0], stored(x)[0]) < 1e-6
    layer.reset_parameters()
    assert all(map(torch.equal, layer.buffers(), LSWM(3, 4, 2, bidirectional=True).buffers()))


@pytest.mark.parametrize("init", ["balanced", "published"])
def test_a_buffer_that_was_left_on_the_meta_device_is_an_error(init):
    layer = LSWM(4, init=init, device="meta")
    layer.cells[0].weight, layer.cells[0].bias = LSWM(4).parameters()
    with pytest.raises((RuntimeError, ValueError), match="meta"):
        layer(torch.randn(2, 3, 4))


def test_a_layer_refuses_a_checkpoint_with_features_that_it_lacks():
    with pytest.raises(RuntimeError, match=r"Unexpected key.*residual.*output_gain.*offset"):
        LSWM(4, 4, 2, **PLAIN).load_state_dict(LSWM(4, 4, 2).state_dict())


def test_a_layer_that_a_checkpoint_lacks_keeps_its_features():
    model = nn.Sequential(nn.Linear(3, 3), LSWM(3, 4, 2))
    before = copy.deepcopy(model[1])
    model.load_state_dict(nn.Sequential(nn.Linear(3, 3)).state_dict(), strict=False)
    model[1].load_state_dict({"cells.0.bias": before.cells[0].bias}, strict=False)
    assert same(model[1], before, torch.randn(2, 5, 3))
