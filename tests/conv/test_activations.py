"""`bias` and `activation` on every backend."""

import pytest
import torch
from torch.nn import functional

from lswm_kernels import fft_conv
from tests.conv.problems import (
    LAYOUTS,
    OPTIONAL,
    ROWS,
    TAPS,
    Backend,
    assert_accurate,
    assert_same_bits,
    random_problem,
)

ACTIVATIONS = [None, "silu", "gelu"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_is_conv1d_with_its_bias_and_then_the_activation(activation):
    def by_conv1d(u, kernel, skip, pre_gate, post_gate, bias, activation=None, **options):
        z = u * pre_gate
        a = functional.conv1d(functional.pad(z, (3, 0)), kernel.flip(1)[:, None], bias, groups=3)
        a = a + skip[:, None] * z
        return post_gate * (a if activation is None else getattr(functional, activation)(a))

    problem = random_problem(2, 3, 9, taps=4, dtype=torch.float64).activated(activation)
    assert_accurate(problem.exact(), problem.solve(Backend("conv1d"), function=by_conv1d))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("length", "taps", "reverse", "circular"),
    [
        (40, 4, None, False),
        (40, 40, 9, False),
        (40, 20, 21, True),
        (257, 257, 257, False),
        (5000, 21, 6, False),
        (5000, 21, 6, True),
    ],
)
def test_each_form(costly, activation, length, taps, reverse, circular):
    problem = random_problem(2, 5, length, taps, reverse, circular=circular)
    problem.activated(activation).check(costly)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("wanted", [*ROWS, *TAPS, "bias"])
def test_one_gradient_alone(fused, wanted, activation):
    random_problem(3, 5, 40, reverse=9).activated(activation).check(fused, wanted=[wanted])


@pytest.mark.parametrize("absent", [("bias",), OPTIONAL], ids="-".join)
def test_optional_inputs(fused, absent):
    random_problem(3, 5, 40, reverse=9).activated("gelu").without(*absent).check(fused)


@pytest.mark.parametrize("taps", [3, 256])
def test_with_shared_filters_and_documents(costly, taps):
    problem = random_problem(2, 6, 256, taps, reverse=taps).activated("silu").shared(2)
    problem.packed([1, 64, 65, 2, 100, 24], [256]).check(costly)


@pytest.mark.parametrize("taps", [4, 100])
@pytest.mark.parametrize("layout", ["channel-last", "stepped"])
def test_16_bits_are_rounded_once_in_any_layout(costly, layout, taps):
    problem = random_problem(3, 5, 100, taps, dtype=torch.bfloat16).activated("silu")
    problem.check(costly, layout=LAYOUTS[layout])


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_far_from_0_the_activation_is_0_or_its_argument(fused, activation):
    bias = torch.tensor([-1e18, -200, 200, 1e18], device=fused.device, requires_grad=True)
    u = torch.zeros(1, 4, 40, device=fused.device)
    y = fft_conv(u, u.new_ones(4, 40), bias=bias, activation=activation, backend=fused.name)
    assert y[0, :, 7].tolist() == pytest.approx([0, 0, 200, 1e18], abs=1e-30, rel=1e-6)
    assert torch.autograd.grad(y.sum(), bias)[0].tolist() == pytest.approx([0, 0, 40, 40])


@pytest.mark.parametrize("taps", [3, 40])
def test_a_bad_document_spoils_no_other(fused, taps):
    problem = random_problem(1, 3, 40, taps, reverse=2).activated("gelu").packed([11, 9, 20])
    clean, kept = problem.solve(fused), [*range(11), *range(20, 40)]
    problem.inputs["u"][..., 11:20] = problem.dy[..., 11:20] = torch.nan
    spoiled = problem.solve(fused)
    assert spoiled["y"][..., 11:20].isnan().all()
    assert_same_bits(
        *({name: x[name][..., kept] for name in ("y", *ROWS)} for x in (spoiled, clean))
    )


def test_no_taps_leave_the_bias(backend):
    problem = random_problem(2, 3, 40, taps=0).activated("silu").without("skip", "pre_gate")
    problem.check(backend, wanted=["bias", "post_gate"])


def test_empty(backend):
    results = random_problem(0, 3, 5).activated("silu").solve(backend)
    assert torch.equal(results["bias"], torch.zeros(3))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("mode", ["zeros", "circular"])
@pytest.mark.parametrize("taps", [4, 5])
def test_the_manuals_recipe_for_a_centred_conv1d(taps, mode):
    conv = torch.nn.Conv1d(3, 3, taps, padding="same", padding_mode=mode, groups=3).double()
    x, w, n = torch.randn(2, 3, 20).double(), conv.weight[:, 0], (taps + 1) // 2
    options = {"reverse_kernel": w[:, n:], "bias": conv.bias, "circular": mode == "circular"}
    assert_accurate({"y": fft_conv(x, w[:, :n].flip(1), **options)}, {"y": conv(x)})
