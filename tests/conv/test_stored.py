"""What release 0.1 stored must load, and give the results that it gave. Never remake the files."""

from pathlib import Path

import pytest
import torch

import lswm_kernels
from lswm_kernels.accuracy import relative_error
from tests.conv.layers.oracle import FP32

STORED = Path(__file__).parents[1] / "data" / "conv_0_1"
LAYERS = torch.load(STORED / "layers.pt")


def restored(case):
    layer = getattr(lswm_kernels, case["layer"])(**case["arguments"])
    layer.load_state_dict(case["state_dict"])
    return layer.eval()


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict(name):
    case = LAYERS[name]
    assert relative_error(restored(case)(case["input"]), case["output"]) < FP32


def test_a_state_dict_that_has_lost_its_version():
    case = LAYERS["h3_conv"]
    with pytest.warns(UserWarning, match="taken to be from release 0.1"):
        layer = restored(case | {"state_dict": dict(case["state_dict"])})
    assert relative_error(layer(case["input"]), case["output"]) < FP32


def test_layers_that_were_pickled_whole():
    case = torch.load(STORED / "pickled_layers.pt", weights_only=False)
    assert relative_error(case["layer"](case["input"]), case["output"]) < FP32


@pytest.mark.parametrize("name", ["long_conv", "h3_conv", "h3_conv_heads"])
@torch.no_grad()
def test_a_cache(name):
    case = torch.load(STORED / "caches.pt")[name]
    layer, cache, outputs = restored(case), case["cache"], []
    assert relative_error(layer.prefill(case["input"], cache=cache)[0], case["output"]) < FP32
    for x_t in case["input"].unbind(1):
        y_t, cache = layer.step(x_t, cache)
        outputs.append(y_t)
    assert relative_error(torch.stack(outputs, 1), case["output"]) < FP32


def test_an_exported_program():
    model = torch.export.load(STORED / "program.pt2").module()
    case = torch.load(STORED / "program_results.pt")
    x = case["input"].requires_grad_()
    y = model(x)
    y.backward(case["grad_output"])
    assert relative_error(y, case["output"]) < FP32
    assert relative_error(x.grad, case["grad_input"]) < FP32
