"""What earlier releases stored must load, and give the same results. Never remake the files."""

from pathlib import Path

import pytest
import torch

import lswm_kernels
from lswm_kernels._core.tensors import relative_error
from tests.conv.layers.oracle import FP32

RELEASES = {name: Path(__file__).parents[1] / "data" / f"conv_{name}" for name in ("0_1", "0_2")}
LAYERS, CACHES = (
    {
        f"{release}/{name}": case
        for release, folder in RELEASES.items()
        for name, case in torch.load(folder / file).items()
    }
    for file in ("layers.pt", "caches.pt")
)
every_release = pytest.mark.parametrize("folder", RELEASES.values(), ids=RELEASES)


def restored(case):
    layer = getattr(lswm_kernels, case["layer"])(**case["arguments"])
    layer.load_state_dict(case["state_dict"])
    return layer.eval()


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict(name):
    case = LAYERS[name]
    assert relative_error(restored(case)(case["input"]), case["output"]) < FP32


@pytest.mark.parametrize("name", LAYERS)
def test_a_plain_dict(name):
    """As safetensors gives it back. Nothing in one from release 0.1 shows that release."""
    case = LAYERS[name] | {"state_dict": dict(LAYERS[name]["state_dict"])}
    others = {key: value for key, value in case["arguments"].items() if key != "squash"}
    if name.startswith("0_1"):
        with pytest.raises(RuntimeError, match=r"(?s)Missing.*strict=False.*had squash=0\.001"):
            restored(case | {"arguments": others})
        others = {"squash": 0.001} | case["arguments"]
    layer = restored(case | {"arguments": others})
    assert relative_error(layer(case["input"]), case["output"]) < FP32


@every_release
def test_layers_that_were_pickled_whole(folder):
    case = torch.load(folder / "pickled_layers.pt", weights_only=False)
    assert relative_error(case["layer"](case["input"]), case["output"]) < FP32


@pytest.mark.parametrize("name", CACHES)
@torch.no_grad()
def test_a_cache(name):
    case = CACHES[name]
    layer, cache, outputs = restored(case), case["cache"], []
    assert relative_error(layer.prefill(case["input"], cache=cache)[0], case["output"]) < FP32
    for x_t in case["input"].unbind(1):
        y_t, cache = layer.step(x_t, cache)
        outputs.append(y_t)
    assert relative_error(torch.stack(outputs, 1), case["output"]) < FP32


@pytest.mark.parametrize("name", ["new", "running"])
def test_a_conv_stream(name):
    case = torch.load(RELEASES["0_2"] / "streams.pt")[name]
    stream, outputs = case["stream"], []
    assert relative_error(stream.prefill(case["input"])[0], case["output"]) < FP32
    for u_t in case["input"].unbind(2):
        y_t, stream = stream.step(u_t)
        outputs.append(y_t)
    assert relative_error(torch.stack(outputs, 2), case["output"]) < FP32


@every_release
def test_an_exported_program(folder):
    model = torch.export.load(folder / "program.pt2").module()
    case = torch.load(folder / "program_results.pt")
    x = case["input"].requires_grad_()
    y = model(x)
    y.backward(case["grad_output"])
    assert relative_error(y, case["output"]) < FP32
    assert relative_error(x.grad, case["grad_input"]) < FP32
