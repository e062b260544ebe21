"""What users stored with an earlier release opens whole, and gives the results that it gave.

Those releases wrote the files, under torch 2.14. They are never rewritten.
"""

import pytest
import torch
from torch import nn

from lswm_kernels import LSWM, LSWMEncoder, LSWMState
from lswm_kernels._core.tensors import relative_error
from tests.recurrence.problems import DATA

RELEASES = {release: DATA / f"recurrence_{release}" for release in ("0_1", "0_2")}


def cases(file):
    """Every release's cases, each under its folder and name."""
    return {
        f"{folder.name}/{name}": case
        for folder in RELEASES.values()
        for name, case in torch.load(folder / file).items()
    }


LAYERS, ENCODERS, EXPORTED_CALLS = map(cases, ("layers.pt", "encoders.pt", "exported_calls.pt"))
SETTINGS_OF_0_1 = {"init": "published", "residual": False, "input_limit": None, "output_gain": 1}
every_release = pytest.mark.parametrize("folder", RELEASES.values(), ids=RELEASES)

# A plain dict has no metadata, like a checkpoint that went through safetensors.
with_and_without_metadata = pytest.mark.parametrize(
    "stored_as", [lambda state_dict: state_dict, dict], ids=["metadata", "plain"]
)


def assert_gives(outputs, expected):
    y, state = outputs
    assert isinstance(state, LSWMState)
    assert relative_error(y, expected["y"]) < 1e-5
    assert relative_error(torch.stack(state), expected["state"]) < 1e-5


@with_and_without_metadata
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, stored_as):
    case, options = LAYERS[name], LAYERS[name]["options"]
    if stored_as is dict and name.startswith("recurrence_0_1"):  # nothing shows its release
        with pytest.raises(RuntimeError, match=r"(?s)Missing key.*strict=False.*0\.1 had init="):
            LSWM(**options).load_state_dict(dict(case["state_dict"]))
        options = SETTINGS_OF_0_1 | options
    layer, resaved = LSWM(**options).eval(), LSWM(**options).eval()
    layer.load_state_dict(stored_as(case["state_dict"]))
    resaved.load_state_dict(stored_as(layer.state_dict()))
    for model in (layer, resaved):
        assert_gives(model(case["x"]), case["whole"])
        assert_gives(model(case["x"], **case["masks"]), case["masked"])
        if "state" in case:
            assert_gives(model(case["x"], case["state"]), case["continued"])


@with_and_without_metadata
@pytest.mark.parametrize("case", ENCODERS.values(), ids=ENCODERS)
def test_encoders(case, stored_as):
    encoder = LSWMEncoder(**case["options"])
    encoder.load_state_dict(stored_as(case["state_dict"]))
    assert relative_error(encoder(case["tokens"]), case["whole"]) < 1e-5
    assert relative_error(encoder(case["tokens"], case["lengths"]), case["masked"]) < 1e-5


def test_layers_inside_another_model():
    stored = torch.load(DATA / "lswm_0_1.pt")
    layer = LSWM(3, 4, 2, heads=2, bidirectional=True, **SETTINGS_OF_0_1)  # for a plain dict
    models = nn.ModuleList([layer, LSWMEncoder(5, 4)])
    models.load_state_dict(stored["state_dict"])
    assert relative_error(models[0](stored["x"])[0], stored["y"]) < 1e-5
    assert relative_error(models[1](stored["tokens"]), stored["encoded"]) < 1e-5


@every_release
def test_training_goes_on_from_a_state_and_an_optimiser(folder):
    stored = torch.load(folder / "stream.pt")
    layer = LSWM(**stored["options"])
    optimizer = torch.optim.Adam(layer.parameters())
    layer.load_state_dict(stored["state_dict"]), optimizer.load_state_dict(stored["optimizer"])
    outputs = layer(stored["x"], stored["state"])
    assert_gives(outputs, stored["next"])
    outputs[0].square().sum().backward()
    optimizer.step()
    assert_gives(layer(stored["x"], stored["state"]), stored["trained"])


@every_release
def test_a_whole_pickled_layer(folder):
    stored = torch.load(folder / "pickled.pt", weights_only=False)
    assert_gives(stored["layer"](stored["x"]), stored["whole"])


def test_a_pickled_encoder_and_a_pickled_layer_without_a_limit():
    stored = torch.load(RELEASES["0_2"] / "pickled.pt", weights_only=False)
    assert_gives(stored["unlimited"](stored["x"]), stored["unlimited_whole"])
    assert relative_error(stored["encoder"](stored["tokens"]), stored["encoded"]) < 1e-5


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch reads no newer release's programs")
@pytest.mark.parametrize("name", EXPORTED_CALLS)
def test_exported_programs(name):
    program, call = torch.export.load(DATA / f"{name}.pt2").module(), EXPORTED_CALLS[name]
    x, *others = call["args"]
    if not x.is_floating_point():
        assert relative_error(program(x, *others), call["y"]) < 1e-5
        return
    x = x.clone().requires_grad_()
    outputs = program(x, *others, **call["kwargs"])
    assert_gives(outputs, call)
    assert relative_error(torch.autograd.grad(outputs[0].square().sum(), x)[0], call["dx"]) < 1e-4
