"""Every backend against float64, on the same inputs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from lswm_kernels import fft_conv
from tests.conv.problems import (
    GPU_DTYPES,
    LAYOUTS,
    OPTIONAL,
    ROWS,
    TAPS,
    assert_accurate,
    assert_same_bits,
    random_problem,
)


@pytest.mark.parametrize("length", [1, 2, 7, 257, 784, 14_113])
def test_any_length(backend, length):
    random_problem(2, 3, length, reverse=length).check(backend)


@pytest.mark.parametrize("length", [192, 191])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_dtypes(backend, dtype, length):
    random_problem(3, 5, length, dtype=dtype).check(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_taps_in_16_bits(backend, dtype):
    random_problem(3, 9, 192, reverse=50).map(lambda x: x.to(dtype)).check(backend)


def test_fp16_products_do_not_overflow(backend):
    problem = random_problem(2, 3, 192, dtype=torch.float16)
    large = {name: problem.inputs[name] * 300 for name in ("u", "pre_gate")}
    small = {name: problem.inputs[name] / 300 for name in ("kernel", "skip")}
    problem.but(**large, **small).check(backend)


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize(
    ("taps", "reverse"),
    [(0, 3), (1, None), (3, 0), (3, 2), (40, None), (20, 20), (20, 21), (40, 40), (97, 130)],
)
def test_any_kernel_length(backend, taps, reverse, circular):
    random_problem(2, 5, 40, taps, reverse, circular=circular).check(backend)


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("length", [5000, 4099])
def test_short_kernels_on_long_rows(backend, length, circular):
    random_problem(2, 4, length, taps=21, reverse=6, circular=circular).check(backend)


@pytest.mark.parametrize("length", [1, 2, 64, 256])
def test_circular_with_a_full_kernel(backend, length):
    random_problem(3, 5, length, circular=True).check(backend)


@pytest.mark.parametrize("absent", [*((name,) for name in OPTIONAL), OPTIONAL], ids="-".join)
def test_optional_inputs(backend, absent):
    random_problem(3, 5, 40, reverse=9).without(*absent).check(backend)


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("wanted", ROWS + TAPS)
def test_one_gradient_alone(fused, wanted, circular):
    random_problem(3, 5, 40, reverse=9, circular=circular).check(fused, wanted=[wanted])


@pytest.mark.parametrize(
    ("length", "taps", "own_skips"), [(40, 40, False), (40, 40, True), (700, 30, True)]
)
def test_shared_filters(backend, length, taps, own_skips):
    random_problem(3, 6, length, taps, reverse=9).shared(2, own_skips).check(backend)


@pytest.mark.parametrize("wanted", ["u", "post_gate", "kernel", "skip"])
def test_one_gradient_alone_with_one_filter_for_all(fused, wanted):
    random_problem(3, 6, 40, reverse=9).shared(1).check(fused, wanted=[wanted])


def test_channel_major_output(backend):
    problem = random_problem(3, 5, 40, reverse=9)
    results = problem.check(backend, function=partial(fft_conv, channel_major=True))
    assert results["y"].stride() == (40, 3 * 40, 1)


def test_a_gradient_is_channel_last_where_its_input_is(fused):
    problem = random_problem(3, 5, 40, reverse=9)
    problem = problem.but(u=LAYOUTS["channel-last"](problem.inputs["u"]))
    results = problem.check(fused)
    assert results["u"].mT.is_contiguous()
    assert results["y"].is_contiguous() and results["pre_gate"].is_contiguous()


def test_nothing_wraps_around(backend):
    u = torch.zeros(1, 2, 64, device=backend.device)
    u[..., -1] = 1
    kernel = 1 + torch.rand(2, 64, device=backend.device)
    y = fft_conv(u, kernel, backend=backend.name)
    torch.testing.assert_close(y, u * kernel[:, :1], rtol=0, atol=2e-6)


def test_reverse_tap_0_reads_the_next_position(backend):
    u = torch.zeros(1, 1, 8, device=backend.device)
    u[..., 5] = 1
    kernel, reverse = torch.tensor([[[1.0, 2, 3, 4]], [[10, 20, 30, 40]]], device=backend.device)
    y = fft_conv(u, kernel, reverse_kernel=reverse, backend=backend.name)
    assert y.flatten().tolist() == pytest.approx([0, 40, 30, 20, 10, 1, 2, 3], abs=2e-5)
    y = fft_conv(u, kernel, reverse_kernel=reverse, circular=True, backend=backend.name)
    assert y.flatten().tolist() == pytest.approx([4, 40, 30, 20, 10, 1, 2, 3], abs=2e-5)


def test_unused_taps_affect_nothing(fused):
    problem = random_problem(2, 3, 40, taps=50, reverse=50)
    expected = problem.check(fused)
    assert not expected["kernel"][:, 40:].any() and not expected["reverse_kernel"][:, 39:].any()
    problem.inputs["kernel"][:, 40:] = problem.inputs["reverse_kernel"][:, 39:] = torch.nan
    assert_same_bits(problem.solve(fused), expected)


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_empty(backend, shape, circular):
    problem = random_problem(*shape, taps=4, reverse=2, circular=circular)
    results = problem.solve(backend)
    for name, like in (problem.inputs | {"y": problem.dy}).items():
        assert torch.equal(results[name], torch.zeros_like(like)), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(fused, layout):
    problem = random_problem(3, 5, 100, reverse=9, dtype=torch.bfloat16)
    assert_same_bits(problem.solve(fused, layout=LAYOUTS[layout]), problem.check(fused))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_expanded_inputs(fused, dim):
    def expanded(x):
        return x.narrow(dim, 0, 1).expand(x.shape) if dim < x.ndim else x

    problem = random_problem(3, 5, 40, reverse=9).map(lambda x: expanded(x).contiguous())
    assert_same_bits(problem.solve(fused, layout=expanded), problem.solve(fused))


def test_gradient_of_a_sum(fused):
    problem = random_problem(3, 5, 40)
    leaves = {
        name: x.to(fused.device, copy=True).requires_grad_() for name, x in problem.inputs.items()
    }
    fft_conv(**leaves, backend=fused.name).sum().backward()
    exact = replace(problem, dy=torch.ones(3, 5, 40)).exact()
    assert_accurate({name: leaf.grad for name, leaf in leaves.items()}, exact)


@pytest.mark.large_gpu_memory
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_past_31_bits(fused, dim):
    """Each stride fits in 32 bits, and twice it does not. Only a few pages are touched."""
    problem = random_problem(3, 3, 100, dtype=torch.bfloat16).without("skip")
    arena, starts = (
        torch.empty(2**31 + 2**13, dtype=torch.bfloat16, device=fused.device),
        iter(range(0, 2048, 512)),
    )
    strides = (2**30 + 2048, 100, 1) if dim == 0 else (100, 2**30 + 2048, 1)

    def far_apart(x):
        return arena.as_strided(x.shape, strides, next(starts)).copy_(x) if x.ndim == 3 else x

    assert_same_bits(problem.solve(fused, layout=far_apart), problem.check(fused))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_bad_row_spoils_no_other(backend, poison):
    problem = random_problem(4, 5, 40, reverse=9)
    clean = problem.solve(backend)
    problem.inputs["u"][1, 2, 7] = problem.dy[1, 2, 9] = poison
    spoiled = problem.solve(backend)
    assert not torch.equal(spoiled["y"], clean["y"])
    for name in clean:
        where = 2 if name in TAPS else (1, 2)
        spoiled[name][where] = clean[name][where]
    assert_same_bits(spoiled, clean)


def test_same_bits_every_time(fused):
    problem = random_problem(7, 2, 784, reverse=100)
    first = problem.check(fused)
    for _ in range(19):
        assert_same_bits(problem.solve(fused), first)


def test_inputs_are_left_alone(fused):
    problem = random_problem(2, 3, 40, reverse=9).map(lambda x: x.to(fused.device))
    before = problem.map(torch.clone)
    problem.solve(fused)
    assert_same_bits(problem.inputs | {"dy": problem.dy}, before.inputs | {"dy": before.dy})


def test_two_host_threads(fused):
    problems = [random_problem(3, 5, length) for length in (40, 57) * 4]
    with ThreadPoolExecutor(2) as pool:
        for problem, results in zip(
            problems, pool.map(lambda p: p.solve(fused), problems), strict=True
        ):
            assert_accurate(results, problem.exact())


def test_a_large_batch_sums_accurately(fused):
    """Equal samples make rounding errors pile up, where random ones would let them cancel."""
    problem = random_problem(1, 8, 8).map(lambda x: x.expand(1000, -1, -1) if x.ndim == 3 else x)
    problem.check(fused, wanted=["kernel"])
