"""What the long-memory init promises. The published init is pinned in test_layers.py."""

import pytest
import torch

from lswm_kernels import LSWM
from lswm_kernels.accuracy import relative_error
from lswm_kernels.recurrence.reference import gate
from tests.recurrence import rounding
from tests.recurrence.problems import Backend, errors, random_problem


def cell(width, **options):
    torch.manual_seed(0)
    return LSWM(width, **options).cells[0].requires_grad_(False)


def test_every_head_has_every_time_scale():
    memory = 1 / (1 - gate(cell(64, heads=4, init="long_memory").bias[:, 0].double()))
    assert memory.min() >= 2 and memory.max() <= 100_000
    for shortest in (2, 10, 100, 1000, 10_000):
        assert ((shortest <= memory) & (memory < 10 * shortest)).any(1).all()


def test_input_gates_are_shut_by_memory_length_but_can_open():
    long = cell(64, init="long_memory")
    memory = 1 / (1 - gate(long.bias[0].double()))
    assert relative_error(gate(long.bias[1]), (memory / 2) ** -0.75 / 2) < 1e-5

    def share_open(std):
        a = std * torch.randn(4096, 64) @ long.weight[1].T + long.bias[1]
        return (a > 0).float().mean(0)[memory > 100]

    assert share_open(1).max() == 0 and share_open(4).min() > 0.01


def test_bf16_operands_do_not_spoil_the_gradient():
    long = cell(64, init="long_memory")
    problem = random_problem(2, 1024, 64).but(weight=long.weight, bias=long.bias, state=None)
    problem = problem.to(torch.bfloat16)
    exact = problem.to(torch.float64).solve(Backend("cpu"))
    assert errors(rounding.solve(problem), exact)["dx"] < 1e-2


@pytest.mark.parametrize("std", [1, 10, 1000])
def test_a_constant_input_leaves_c_far_inside_fp16s_range(std):
    x = (std * torch.randn(4, 1, 64)).expand(4, 32_768, 64)
    with torch.no_grad():
        assert LSWM(64, init="long_memory")(x)[1].c.abs().max() < 1000


def test_all_else_is_as_published():
    long, published = cell(16, init="long_memory"), cell(16, init="published")
    assert torch.equal(long.bias[2:], published.bias[2:])
    assert torch.equal(long.weight[[0, 2, 3, 4, 5]], published.weight[[0, 2, 3, 4, 5]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 256])
def test_it_fits_in_16_bits(width, dtype):
    long = cell(width, init="long_memory", dtype=dtype)
    assert long.weight.isfinite().all() and long.bias.isfinite().all()


def test_the_first_of_many_steps_gets_a_gradient_and_it_is_not_chaotic():
    layer, x = LSWM(32, init="long_memory"), torch.randn(2, 16_384, 32)
    gradients = []
    for dtype in (torch.float32, torch.float64):
        inputs = x.to(dtype, copy=True).requires_grad_()
        layer.to(dtype)(inputs)[1].c.sum().backward()
        gradients.append(inputs.grad)
    assert relative_error(*gradients) < 1e-2
    # The slowest channels admit a 6,000th of each input, and then lose little of it.
    assert 1e-3 < gradients[1][:, :100].norm() / gradients[1][:, -100:].norm() < 1e2
