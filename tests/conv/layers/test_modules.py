"""The layers as PyTorch modules: options, training, dtypes, storage and the compiler."""

import copy
import pickle

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers import H3Conv, LongConv, parameter_groups
from tests.conv.layers.oracle import (
    FP32,
    KINDS,
    WIDTH,
    every_kind,
    formula,
    gradients,
    make,
    sequence,
)

BUTTERFLY = {"bidirectional": True, "butterfly": True}
IMPLICIT = {"kernel": "implicit"}
every_form = pytest.mark.parametrize("options", [{}, IMPLICIT, BUTTERFLY], ids=str)


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bidirectional": True},
        {"squash": 0.004},
        {"smooth": "time"},
        {"smooth": "frequency"},
        {"kernel_dropout": 0.3},
        {"init": "random"},
        {"init": "random", "smooth": "time"},
        IMPLICIT,
        {**IMPLICIT, "init": "random", "smooth": "time", "kernel_dropout": 0.1},
        BUTTERFLY,
        {**BUTTERFLY, **IMPLICIT},
    ],
    ids=str,
)
def test_every_option_trains_every_parameter(kind, options):
    layer, x = KINDS[kind](16, **options), sequence(4, 16, torch.float32)
    optimizer = torch.optim.Adam(parameter_groups(layer), lr=0.01)
    before = layer.eval()(x).sub(x).square().mean()
    layer.train()(x).sub(x).square().mean().backward()
    optimizer.step()
    assert [name for name, parameter in layer.named_parameters() if not parameter.grad.any()] == []
    assert layer.eval()(x).sub(x).square().mean() < before


@pytest.mark.parametrize("kind", ["longconv", "h3"])
def test_defaults_learn_a_delay(kind):
    layer = KINDS[kind](8)
    optimizer = torch.optim.Adam(parameter_groups(layer, 0.02), lr=0.03)
    for _ in range(200):
        x = sequence(32, 8, torch.float32)
        target = x[:, :-2, 0].relu() if kind == "longconv" else x[:, :-2, 0]  # as a GELU allows
        loss = (layer(x)[:, 2:, 0] - target).square().mean() / target.var()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2  # it is 1 for a layer that cannot look back


@every_kind
@pytest.mark.parametrize("options", [{}, BUTTERFLY], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits(kind, options, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    layer, x = make(kind, 20, stored, **options), sequence(4, 30, stored)
    with torch.autocast("cpu", dtype, enabled=autocast):
        y = layer(x)
    expected, kernel = formula(layer, x), [layer.conv.kernel.weight]
    (gradient,), (wanted,) = gradients(y, kernel), gradients(expected, kernel)
    assert (y.dtype, gradient.dtype) == (dtype, stored)
    # Up to ten roundings lie between the input and a gradient.
    assert relative_error(y, expected) < 2 * torch.finfo(dtype).eps
    assert relative_error(gradient, wanted) < 2 * torch.finfo(dtype).eps


@every_kind
@every_form
def test_copies_compute_the_same(kind, options):
    layer, x = make(kind, **options), sequence(2, 9)
    loaded = make(kind, **options)
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))


@every_kind
@every_form
@pytest.mark.parametrize("module_by_module", [False, True])
def test_building_on_the_meta_device(kind, options, module_by_module):
    with torch.device("meta"):
        layer = KINDS[kind](20, **options)
        assert layer(torch.empty(2, 9, WIDTH)).shape == (2, 9, WIDTH)
    for parameter in layer.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    for module in list(layer.modules())[1:] if module_by_module else [layer]:
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert layer(sequence(2, 9, torch.float32)).isfinite().all()


def test_parameter_names_and_shapes_are_stable():
    def shapes(layer):
        return {name: tuple(value.shape) for name, value in layer.state_dict().items()}

    assert shapes(LongConv(4, 9, **BUTTERFLY)) == {
        "conv.skip": (4,),
        "conv.kernel.weight": (4, 9),
        "conv.kernel.squash": (),
        "conv.reverse_kernel.weight": (4, 9),
        "conv.reverse_kernel.squash": (),
        "conv.butterfly.input_transform.offsets.0": (16, 16, 2),
        "conv.butterfly.input_transform.offsets.1": (2, 2, 2),
        "conv.butterfly.kernel_transform.offsets.0": (16, 16, 2),
        "conv.butterfly.kernel_transform.offsets.1": (2, 2, 2),
        "output.weight": (8, 4),
        "output.bias": (8,),
    }
    assert shapes(LongConv(4, 9, channels=2)) == {
        "conv.skip": (4,),
        "conv.kernel.weight": (4, 9),
        "conv.kernel.squash": (),
        "conv_1.skip": (4,),
        "conv_1.kernel.weight": (4, 9),
        "conv_1.kernel.squash": (),
        "output.weight": (8, 8),
        "output.bias": (8,),
    }
    assert shapes(H3Conv(4, 9, head_dim=2)) == {
        "qkv.weight": (12, 4),
        "qkv.bias": (12,),
        "key_conv.skip": (4,),
        "key_conv.kernel.weight": (4, 9),
        "key_conv.kernel.squash": (),
        "conv.skip": (2,),
        "conv.kernel.weight": (2, 9),
        "conv.kernel.squash": (),
        "output.weight": (4, 4),
        "output.bias": (4,),
    }
    assert shapes(LongConv(4, 9, **IMPLICIT).conv.kernel) == {
        "frequency": (64,),
        "phase": (64,),
        "hidden_weight": (64, 64),
        "hidden_bias": (64,),
        "output_weight": (4, 64),
        "log_decay": (4,),
        "squash": (),
    }


@pytest.mark.parametrize(
    ("kind", "options", "rate"),
    [
        ("longconv_channels", {"bidirectional": True, "smooth": "frequency"}, 0.5),
        ("h3", {}, 1.0),
        pytest.param("longconv", BUTTERFLY, 1.0, marks=pytest.mark.exhaustive),
        pytest.param("h3_heads", IMPLICIT, 1.0, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_compiles_without_a_graph_break_at_two_lengths(kind, options, rate):
    torch.compiler.reset()
    layer = make(kind, 12, torch.float32, **options)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in (9, 21):
        x, lengths = sequence(2, length, torch.float32).requires_grad_(), torch.tensor([4, length])
        y, expected = (model(x, lengths, rate=rate) for model in (compiled, layer))
        assert relative_error(y, expected) < FP32
        inputs = [x, *layer.parameters()]
        for actual, wanted in zip(gradients(y, inputs), gradients(expected, inputs), strict=True):
            assert relative_error(actual, wanted) < FP32


@pytest.mark.parametrize("options", [{}, IMPLICIT], ids=str)
def test_one_export_takes_lengths_on_both_sides_of_max_len(options):
    layer, sizes = make("h3", 20, **options), dict(enumerate(torch.export.dims("B", "L")))
    exported = torch.export.export(layer, (sequence(2, 9),), dynamic_shapes=[sizes]).module()
    for x in (sequence(3, length) for length in (5, 20, 33)):
        assert relative_error(exported(x), layer(x)) < FP32


@pytest.mark.gpu
@every_kind
@every_form
def test_on_a_gpu(kind, options):
    layer, x = make(kind, 100, torch.float32, **options), sequence(2, 150, torch.float32)
    expected = copy.deepcopy(layer).double()(x.double())
    layer, x = layer.cuda(), x.cuda()
    assert relative_error(layer(x), expected) < FP32
    if not layer.options.bidirectional:
        _, cache = layer.prefill(x[:, :9])
        for x_t in x[:, 9:].unbind(1):
            y_t, cache = layer.step(x_t, cache)
        assert relative_error(y_t, expected[:, -1]) < FP32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"d_model": 0}, ValueError, "d_model must be at least 1"),
        ({"max_len": 8.0}, TypeError, "max_len must be an integer"),
        ({"squash": -1}, ValueError, "squash must be"),
        ({"squash": True}, TypeError, "squash must be a threshold"),
        ({"smooth": True}, ValueError, "smooth must be one of"),
        ({"kernel_dropout": 1.5}, ValueError, "kernel_dropout must be"),
        ({"init": "double_exp"}, ValueError, "init must be one of"),
        ({"kernel": "hyena"}, ValueError, "kernel must be one of"),
        ({"bidirectional": "false"}, ValueError, "bidirectional must be one of"),
        ({"backend": "triton"}, ValueError, "backend must be one of"),
        ({"head_dim": 4}, ValueError, "head_dim must divide d_model = 6"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        H3Conv(**{"d_model": 6, "max_len": 8, **options})


@every_kind
def test_bad_input_is_named(kind):
    layer, x = make(kind), sequence(2, 9)
    for wrong in (x[0], x.mT, x[..., :1]):
        with pytest.raises(ValueError, match=r"x must have shape \[B, L, 6\]"):
            layer(wrong)
    with pytest.raises(TypeError, match=r"x must have dtype torch\.float64"):
        layer(x.float())
    with pytest.raises(ValueError, match="x must be on the layer's device"):
        layer(x.to("meta"))
    for lengths in ([9], [-1, 9], [10, 9]):
        with pytest.raises(ValueError, match="lengths must"):
            layer(x, lengths)
    for rate in (0, -1, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="rate must be positive"):
            layer(x, rate=rate)
