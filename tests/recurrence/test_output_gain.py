"""The output gain multiplies y and h, and changes nothing inside the recurrence."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lswm_kernels import LSWM, LSWMEncoder, parallel_reports
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.layers.init import INITS, output_gain
from tests.harness.gpu import emulate

GAIN = 3


def twins(*sizes, **options):
    """One layer with `GAIN`, and one with the same parameters and no gain."""
    layer, plain = (LSWM(*sizes, output_gain=gain, **options) for gain in (GAIN, 1))
    plain.load_state_dict(dict(layer.named_parameters()), strict=False)
    return layer, plain


def assert_scaled(layer, plain, x, limit, **masks):
    """Outputs, and the gradients of the input, the first state and the parameters."""
    first = [torch.randn_like(field) for field in layer.initial_state(len(x))]

    def results(model, gain):
        leaves = [tensor.clone().requires_grad_() for tensor in (x, *first)]
        torch.manual_seed(1)  # for the same dropout and the same seeds
        y, state = model(leaves[0], [leaves[1] / gain, *leaves[2:]], **masks)
        outputs = [gain * y, gain * state.h, *state[1:]]
        seeds = [torch.randn(each.shape).to(each) for each in outputs]
        return *outputs, *torch.autograd.grad(outputs, [*leaves, *model.parameters()], seeds)

    assert max(map(relative_error, results(layer, 1), results(plain, GAIN))) < limit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "dropout": 0.3},
        {"num_layers": 2, "residual": False},
        {"num_layers": 2, "bidirectional": True, "heads": 2},
        {"init": "published", "input_limit": None},
        {"num_layers": 2, "recompute": True},
        {"num_layers": 2, "grad_clip": 0.01},
        {"num_layers": 2, "backend": "reference"},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_it_scales_y_and_h_alone(options, masked):
    masks = {"lengths": [7, 0, 4], "resets": torch.rand(3, 7) < 0.3} if masked else {}
    x = torch.randn(3, 7, 5, dtype=torch.float64)
    assert_scaled(*twins(5, 6, dtype=torch.float64, **options), x, 1e-12, **masks)


def test_on_every_backend(backend):
    x = torch.randn(2, 4, 16, device=backend.device)
    assert_scaled(*twins(16, backend=backend.name, device=backend.device), x, 1e-5)


def test_in_parallel_over_time():
    layer, plain = twins(8, dtype=torch.float64)
    layer.parallel = True
    with parallel_reports() as reports:
        assert_scaled(layer, plain, torch.randn(1, 16_384, 8, dtype=torch.float64), 1e-11)
    assert [report.converged for report in reports] == [True, True]


def test_packed_and_unbatched_input():
    (layer, plain), rows = twins(3, 4, 2), [torch.randn(2, 3), torch.randn(5, 3)]
    for x in (pack_sequence(rows, enforce_sorted=False), rows[0]):
        (y, state), (plain_y, plain_state) = (each(x, each(x)[1]) for each in (layer, plain))
        assert relative_error(y.data, GAIN * plain_y.data) < 1e-6
        assert relative_error(state.h, GAIN * plain_state.h) < 1e-6


@pytest.mark.parametrize("init", INITS)
def test_the_default_depends_on_the_init_and_an_encoder_has_none(init):
    layer, plain = LSWM(4, init=init), LSWM(4, init=init, output_gain=1)
    plain.load_state_dict(dict(layer.named_parameters()), strict=False)
    x = torch.randn(2, 3, 4)
    assert torch.equal(layer(x)[0], output_gain(init) * plain(x)[0])
    assert output_gain("published") == 1
    assert LSWMEncoder(5, 4, init=init).lswm.output_gain is None


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_a_cpu_makes_no_extra_pass_over_the_sequence(options):
    def passes(layer):
        with torch.profiler.profile(record_shapes=True) as profile:
            y, _ = layer(torch.ones(2, 37, 4, requires_grad=True))
            y.backward(torch.ones_like(y))
        return [e.name for e in profile.events() if any(37 in s for s in e.input_shapes)]

    with_gain, without = map(passes, twins(4, **options))
    assert with_gain == without != []


@pytest.mark.emulated
@pytest.mark.parametrize("recompute", [False, True])
def test_under_autocast_the_input_is_limited_before_it_is_rounded(recompute):
    layer, x = LSWM(24, recompute=recompute), 1e6 * torch.randn(2, 3, 24)
    dy = torch.randn_like(x)

    def results(x):
        y, _ = layer(x.requires_grad_(), lengths=[3, 2])
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))

    with emulate() as gpu, torch.autocast("cpu", torch.float16):
        found = results(x)
    assert found[0].dtype == torch.float16 and gpu.launches
    layer.double().backend = "reference"
    assert max(map(relative_error, found, results(x.detach().double()))) < 3e-3
