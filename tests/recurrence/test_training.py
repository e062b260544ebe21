"""A default `LSWM` learns, in the settings where a plain stack of published cells does not."""

import pytest
import torch
from torch import nn

from lswm_kernels import LSWM


def accuracy_after_training(layer, std=1.0, mean=0.0, steps=80):
    """The task is to name the sign that a feature had one step ago."""
    head = nn.Linear(layer.hidden_size, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.02)
    for _ in range(steps):
        noise = torch.randn(8, 17, layer.input_size)
        signs, logits = noise[:, :-1, :1] > 0, head(layer(mean + std * noise[:, 1:])[0])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, signs.float()).backward()
        optimizer.step()
    return ((logits > 0) == signs)[:, 1:].float().mean()


@pytest.mark.parametrize(("depth", "heads"), [(1, 1), (2, 4), (8, 1)])
def test_a_stack_learns(depth, heads):
    assert accuracy_after_training(LSWM(3, 16, depth, heads=heads)) > 0.9


@pytest.mark.parametrize(("std", "mean"), [(0.1, 0), (1000, 0), (1, 3)])
def test_it_learns_from_input_of_any_size(std, mean):
    assert accuracy_after_training(LSWM(3, 16), std, mean, steps=200) > 0.85


@pytest.mark.parametrize("redraw", [nn.init.orthogonal_, lambda w: nn.init.normal_(w, std=0.02)])
def test_it_learns_after_a_script_zeroes_biases_and_redraws_weights(redraw):
    layer = LSWM(3, 16, 2)
    for name, parameter in layer.named_parameters():
        nn.init.zeros_(parameter) if "bias" in name else redraw(parameter)
    assert accuracy_after_training(layer) > 0.9


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize(("std", "mean"), [(0.1, 0), (5, 0), (1000, 0), (1, 1000)])
def test_gradients_stay_moderate_over_many_steps(std, mean, heads):
    layer = LSWM(32, 32, 2, heads=heads, bidirectional=True)
    x = torch.randn(2, 1000, 32) * std + mean
    x[..., :4] *= 100  # one head's input is far larger than the others'
    layer(x)[0].square().mean().backward()
    assert 1e-3 < nn.utils.get_total_norm([p.grad for p in layer.parameters()]) < 10


@pytest.mark.parametrize(("depth", "heads"), [(1, 1), (1, 8), (4, 1)])
def test_the_output_is_mostly_signal_and_about_as_large_as_an_lstms(depth, heads):
    """A large constant part would saturate attention, and slow whatever reads the output."""
    x = torch.randn(256, 40, 128)
    y = LSWM(128, 128, depth, heads=heads)(x)[0][:, -1]
    lstm_y = nn.LSTM(128, 128, batch_first=True)(x)[0][:, -1]
    assert y.mean(0).norm() < 0.5 * y.std(0).norm()
    assert 0.8 < y.std(0).norm() / lstm_y.std(0).norm() < 3


def test_a_change_of_bias_moves_slow_channels_no_further_than_fast_ones():
    """SGD at a high rate diverges otherwise."""
    layer = LSWM(64).requires_grad_(False)
    layer.cells[0].bias[3:5] += 0.1
    moved = layer(torch.zeros(1, 200, 64))[0][0, -1].abs()
    assert 0.5 < moved[-8:].mean() / moved[:8].mean() < 2


@pytest.mark.parametrize("width", [1, 2, 3])
def test_the_narrowest_heads_pass_a_signal(width):
    y, _ = LSWM(16 * width, heads=16)(torch.randn(64, 50, 16 * width))
    assert y[:, -1].std(0).mean() > 0.05


def test_a_layer_passes_a_signal_that_a_published_one_loses():
    x = torch.randn(16, 50, 64)

    def signal(depth, init):
        return LSWM(64, 64, depth, init=init, residual=False)(x)[0].std(0).mean()

    assert signal(1, "balanced") > 30 * signal(1, "published")
    assert signal(2, "balanced") > 30**2 * signal(2, "published")
