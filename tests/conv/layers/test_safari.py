"""Checkpoints, outputs and gradients recorded from HazyResearch/safari."""

from pathlib import Path

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers import H3Conv, LongConv
from tests.conv.layers.oracle import FP32

DATA = Path(__file__).parents[2] / "data"
CASES = torch.load(DATA / "safari_layers.pt") | torch.load(DATA / "safari_channels.pt")


@pytest.mark.parametrize("name", CASES)
def test_from_safari_reproduces_the_original(name):
    case, layer_type = CASES[name], H3Conv if name == "h3_conv" else LongConv
    layer = layer_type.from_safari(case["state_dict"], squash=case["squash"])
    x = case["input"].clone().requires_grad_()
    y = layer(x)
    y.backward(case["grad_output"])
    assert relative_error(y, case["output"]) < FP32
    assert relative_error(x.grad, case["grad_input"]) < FP32


def test_the_layer_takes_options_and_owns_its_weights():
    weights = {key: value.double() for key, value in CASES["long_conv"]["state_dict"].items()}
    layer = LongConv.from_safari(weights, 0.003, kernel_dropout=0.2)
    assert layer.options.kernel_dropout == 0.2
    assert layer.conv.skip.dtype == torch.float64
    torch.nn.init.zeros_(layer.conv.skip)
    assert weights["D"].all()
    assert LongConv.from_safari(weights, 0.003, dtype=torch.half).conv.skip.dtype == torch.half


def test_a_pointwise_conv1d_stands_for_the_linear_layer():
    case = CASES["long_conv"]
    weights = dict(case["state_dict"])
    weights["output_linear.0.weight"] = weights["output_linear.0.weight"][..., None]
    layer = LongConv.from_safari(weights, case["squash"])
    assert relative_error(layer(case["input"]), case["output"]) < FP32


def test_other_checkpoints_are_refused():
    weights = CASES["long_conv"]["state_dict"]
    with pytest.raises(ValueError, match=r"missing \['k_D'"):
        H3Conv.from_safari(weights, 0.003)
    with pytest.raises(ValueError, match=r"unexpected \['block_fft_u.mat_2'\]"):
        LongConv.from_safari({**weights, "block_fft_u.mat_2": torch.zeros(1)}, 0.003)
    with pytest.raises(ValueError, match="must hold 2 kernels, or 4 if bidirectional, got 1"):
        LongConv.from_safari({**weights, "D": torch.zeros(2, 8)}, 0.003)


@pytest.mark.parametrize(("name", "layer_type"), [("long_conv", LongConv), ("h3_conv", H3Conv)])
def test_what_is_not_a_state_dict_is_named(name, layer_type):
    weights = CASES[name]["state_dict"]
    for wrong in ("layer.pt", Path("layer.pt"), None, torch.nn.Identity()):
        with pytest.raises(TypeError, match="state_dict must be a mapping of names to tensors"):
            layer_type.from_safari(wrong, 0.003)
    for key in weights:
        with pytest.raises(TypeError, match=f'"{key}". must be a tensor, got ndarray'):
            layer_type.from_safari(weights | {key: weights[key].numpy()}, 0.003)
    with pytest.raises(TypeError, match="squash must be"):
        layer_type.from_safari(weights, None)
