"""One rule for both operators: a load changes a constant only where the checkpoint says so."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import swa_utils

import lswm_kernels
from lswm_kernels import LSWM, H3Conv, LongConv
from lswm_kernels._core.tensors import relative_error
from tests.recurrence.problems import DATA

pytestmark = pytest.mark.filterwarnings("ignore:squash=.* zeroes every initial tap")


def output(layer, x):
    y = layer.eval()(x)
    return torch.cat([y[0].flatten(), y[1].h.flatten()]) if isinstance(y, tuple) else y


def lively(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


# The layer's class and sizes, and the options that only the saved layer is given.
TODAY = {
    "LSWM": (lambda **o: LSWM(4, 4, 2, **o), {"input_limit": 0.3, "output_gain": 7}),
    "LSWM both ways": (lambda **o: LSWM(4, 6, 2, heads=2, bidirectional=True, **o), {}),
    "LSWM no limit": (lambda **o: LSWM(4, 4, 2, input_limit=None, **o), {"output_gain": 2}),
    "LongConv": (lambda **o: LongConv(4, 8, channels=2, bidirectional=True, **o), {"squash": 0.1}),
    "H3Conv": (lambda **o: H3Conv(4, 8, head_dim=2, **o), {"squash": 0.1}),
    "implicit": (lambda **o: LongConv(4, 8, kernel="implicit", **o), {"squash": 0.1}),
}
every_layer = pytest.mark.parametrize("name", TODAY)


def saved_today(name):
    build, options = TODAY[name]
    torch.manual_seed(0)
    layer, x = lively(build(**options)), torch.randn(2, 9, 4)
    return build, layer.state_dict(), x, output(layer, x).detach()


def saved_earlier(operator, release, name):
    case = torch.load(DATA / f"{operator}_{release}" / "layers.pt")[name]
    if operator == "conv":
        arguments = {key: value for key, value in case["arguments"].items() if key != "squash"}
        kind = getattr(lswm_kernels, case["layer"])
        return lambda: kind(**arguments), case["state_dict"], case["input"], case["output"]
    expected = torch.cat([case["whole"]["y"].flatten(), case["whole"]["state"][0].flatten()])
    return lambda: LSWM(**case["options"]), case["state_dict"], case["x"], expected


CHECKPOINTS = {name: saved_today(name) for name in TODAY} | {
    "/".join(place): saved_earlier(*place)
    for place in [
        ("recurrence", "0_1", "stack"),
        ("recurrence", "0_2", "both_ways"),
        ("recurrence", "0_2", "no_limit"),
        ("recurrence", "0_2", "published"),
        ("conv", "0_1", "h3_conv"),
        ("conv", "0_2", "h3_conv_heads"),
        ("conv", "0_2", "long_conv_implicit"),
    ]
}


def part(state_dict, keys, with_metadata):
    shard = OrderedDict((key, state_dict[key]) for key in keys)
    if with_metadata:
        shard._metadata = state_dict._metadata
    return shard


def constants(layer):
    return {name: buffer.clone() for name, buffer in layer.named_buffers()}


def same(these, those, names):
    return all(torch.equal(these[name], those[name]) for name in names)


HOW_MANY = st.sampled_from([0, 1, 3, 100])


@pytest.mark.parametrize("name", CHECKPOINTS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_shards_of_any_subset_in_any_order(name, data):
    """Each constant ends as in a whole load, or keeps its value and is always reported missing."""
    build, state_dict, x, expected = CHECKPOINTS[name]
    dropped = data.draw(st.sets(st.sampled_from(list(state_dict)), max_size=data.draw(HOW_MANY)))
    keys = data.draw(st.permutations([key for key in state_dict if key not in dropped]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(keys)), max_size=4)))
    shards = [keys[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    # With `_metadata`, what 0.2 stored minus a feature's buffers is also what it stored without it.
    with_metadata = data.draw(st.booleans()) and not name.startswith("recurrence/0_2")

    layer, whole = build(), build()
    whole.load_state_dict(state_dict)
    own, never_given = constants(layer), set(layer.state_dict())
    for shard in shards:
        before = constants(layer)
        missing, unexpected = layer.load_state_dict(part(state_dict, shard, with_metadata), False)
        assert not unexpected and same(constants(layer), before, before.keys() & missing)
        never_given &= set(missing)
    assert same(constants(layer), own, own.keys() & never_given)
    assert same(constants(layer), constants(whole), own.keys() - never_given)
    assert dropped & set(layer.state_dict()) <= never_given | {"output_gain"}
    if not dropped and "0_1" not in name:
        assert not never_given
    if not never_given:
        assert relative_error(output(layer, x), expected) < 1e-5


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("with_metadata", [False, True])
def test_one_deleted_entry_is_reported(name, with_metadata):
    build, state_dict, _, _ = CHECKPOINTS[name]
    for deleted in state_dict:
        if deleted == "residual" and with_metadata and "0_2" in name:
            continue  # exactly what 0.2 stored for residual=False
        layer, keys = build(), [key for key in state_dict if key != deleted]
        with pytest.raises(RuntimeError, match="Missing key"):
            layer.load_state_dict(part(state_dict, keys, with_metadata))


@every_layer
def test_only_the_parameters(name):
    build, _ = TODAY[name]
    model, x = nn.Sequential(lively(build())), torch.randn(2, 9, 4)
    other, parameters = nn.Sequential(build()), dict(model.named_parameters())
    with pytest.raises(RuntimeError, match=r"(?s)partial.*strict=False.*earlier release.*0\.1 had"):
        other.load_state_dict(parameters)
    missing, _ = other.load_state_dict(parameters, strict=False)
    assert sorted(missing) == sorted(dict(model.named_buffers()))
    assert [f"{key}" for key in missing] == missing == pickle.loads(pickle.dumps(missing))
    assert torch.equal(output(other[0], x), output(model[0], x))


@every_layer
def test_every_entry_is_a_parameter_or_a_buffer(name):
    layer = TODAY[name][0]()
    assert (
        layer.state_dict().keys()
        == dict([*layer.named_parameters(), *layer.named_buffers()]).keys()
    )


def test_a_gain_of_1_loads_into_a_layer_that_has_none_and_back():
    build, state_dict, x, expected = CHECKPOINTS["recurrence/0_2/no_limit"]
    layers = build(), LSWM(4, 4, 2, input_limit=None, output_gain=1), build()
    for layer in layers:
        layer.load_state_dict(state_dict)
        state_dict = dict(layer.state_dict())
        assert relative_error(output(layer, x), expected) < 1e-5


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_averages_and_differences_of_the_buffers(name, average):
    build, state_dict, x, expected = CHECKPOINTS[name]
    (layer := build()).load_state_dict(state_dict)
    averaged = swa_utils.AveragedModel(layer, multi_avg_fn=average, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(layer)
    assert relative_error(output(averaged, x), expected) < 1e-5
    layer.load_state_dict({key: v + (v - v) for key, v in layer.state_dict().items()})
    assert relative_error(output(layer, x), expected) < 1e-5


def test_an_average_of_a_layer_that_was_pickled_with_an_infinite_limit():
    stored = torch.load(DATA / "recurrence_0_2" / "pickled.pt", weights_only=False)
    averaged = swa_utils.AveragedModel(stored["unlimited"], use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(stored["unlimited"])
    assert relative_error(averaged(stored["x"])[0], stored["unlimited_whole"]["y"]) < 1e-5


@pytest.fixture
def empty_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.usefixtures("empty_is_nan")
def test_to_empty_keeps_the_constants(name):
    build, state_dict, x, expected = CHECKPOINTS[name]
    (layer := build()).load_state_dict(state_dict)
    emptied = nn.Sequential(copy.deepcopy(layer)).to_empty(device="cpu")[0]
    assert all(parameter.isnan().all() for parameter in emptied.parameters())
    for parameter, values in zip(emptied.parameters(), layer.parameters(), strict=True):
        parameter.data.copy_(values)
    assert relative_error(output(emptied, x), expected) < 1e-5


@every_layer
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("empty_is_nan")
def test_a_meta_layer_that_is_given_only_parameters_has_its_own_constants(name, assign):
    build, options = TODAY[name]
    layer, late, x = lively(build(**options)), build(device="meta", **options), torch.randn(2, 9, 4)
    if not assign:
        late.to_empty(device="cpu")
    late.load_state_dict(dict(layer.named_parameters()), strict=False, assign=assign)
    assert torch.equal(output(late, x), output(layer, x))


@every_layer
@pytest.mark.usefixtures("empty_is_nan")
def test_a_loader_that_allocates_the_buffers_that_its_checkpoint_lacks(name):
    """As transformers' `from_pretrained` does."""
    build, options = TODAY[name]
    layer, x = lively(build(**options)), torch.randn(2, 9, 4)
    late = pickle.loads(pickle.dumps(copy.deepcopy(build(device="meta", **options))))
    for module, source in zip(late.modules(), layer.modules(), strict=True):
        for key, parameter in source.named_parameters(recurse=False):
            setattr(module, key, parameter)
        for key, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, key, torch.empty_like(buffer, device="cpu"))
    assert torch.equal(output(late, x), output(layer, x))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_whole_checkpoint_is_assigned(name):
    build, state_dict, x, expected = CHECKPOINTS[name]
    with torch.device("meta"):
        layer = build()
    layer.load_state_dict(copy.deepcopy(state_dict), assign=True)
    assert {(each.device.type, each.dtype) for each in layer.buffers()} == {("cpu", x.dtype)}
    assert relative_error(output(layer, x), expected) < 1e-5


@every_layer
def test_the_hubs_shards(name, tmp_path):
    hub, safetensors = map(pytest.importorskip, ("huggingface_hub", "safetensors.torch"))
    build, state_dict, x, expected = CHECKPOINTS[name]
    hub.save_torch_state_dict(dict(state_dict), tmp_path, max_shard_size=100)
    files = sorted(tmp_path.glob("*.safetensors"))
    layers = build(), build()
    hub.load_torch_model(layers[0], tmp_path)
    for file in reversed(files):
        layers[1].load_state_dict(safetensors.load_file(file), strict=False)
    assert len(files) > 2 and all(torch.equal(output(each, x), expected) for each in layers)


def dispatched(build, state_dict, folder):
    accelerate, safetensors = map(pytest.importorskip, ("accelerate", "safetensors.torch"))
    safetensors.save_file(dict(state_dict), file := folder / "model.safetensors")
    with accelerate.init_empty_weights():
        layer = build()
    return accelerate.load_checkpoint_and_dispatch(layer, str(file), device_map={"": "cpu"})


@every_layer
def test_accelerates_loader(name, tmp_path):
    build, state_dict, x, expected = CHECKPOINTS[name]
    assert relative_error(output(dispatched(build, state_dict, tmp_path), x), expected) < 1e-6


def test_a_loader_that_skips_the_migrations_never_adds_a_gain_to_release_0_2(tmp_path):
    build, state_dict, x, expected = CHECKPOINTS["recurrence/0_2/no_limit"]
    with pytest.raises(ValueError, match="shape"):
        dispatched(build, state_dict, tmp_path)
    layer = dispatched(lambda: LSWM(4, 4, 2, input_limit=None, output_gain=1), state_dict, tmp_path)
    assert relative_error(output(layer, x), expected) < 1e-5
