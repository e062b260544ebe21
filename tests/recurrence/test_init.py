"""What the long-memory init promises. The published init is pinned in test_layers.py."""

import pytest
import torch
from torch import nn

from lswm_kernels import LSWM, LSWMEncoder
from lswm_kernels._core.tensors import relative_error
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
    assert relative_error(gate(long.bias[1]), (2 * memory).rsqrt().clamp(min=0.05)) < 1e-5
    opened = torch.randn(4096, 64) @ long.weight[1].T + long.bias[1] > 0
    share = opened.float().mean(0)[memory > 100]
    assert share.min() > 0.01 and share.max() < 0.15


def bf16_error_of_dx(cell, x):
    given = {"x": x, "weight": cell.weight.detach(), "bias": cell.bias.detach(), "state": None}
    problem = random_problem(*x.shape).but(**given).to(torch.bfloat16)
    exact = problem.to(torch.float64).solve(Backend("cpu"))
    return errors(rounding.solve(problem), exact)["dx"]


def test_bf16_operands_do_not_spoil_the_gradient():
    assert bf16_error_of_dx(cell(64, init="long_memory"), torch.randn(2, 1024, 64)) < 1e-2


def test_plain_adam_finds_a_needle_and_bf16_still_gives_the_gradient():
    def haystacks(rows, length):
        tokens, needles = torch.randint(8, 16, (rows, length)), torch.randint(8, (rows,))
        tokens[torch.arange(rows), torch.randint(length // 4, (rows,))] = needles
        return tokens, needles

    encoder = LSWMEncoder(16, 64, init="long_memory")
    model = nn.Sequential(encoder, nn.Linear(64, 8))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(90):  # the length doubles from 8 to 256
        tokens, needles = haystacks(32, 8 << step // 15)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), needles).backward()
        optimizer.step()
    tokens, needles = haystacks(100, 256)
    assert (model(tokens).argmax(1) == needles).sum() >= 95
    assert bf16_error_of_dx(encoder.lswm.cells[0], encoder.embedding(tokens[:2]).detach()) < 1e-2


@pytest.mark.parametrize("std", [1, 10, 1000])
def test_a_constant_input_leaves_c_far_inside_fp16s_range(std):
    x = (std * torch.randn(4, 1, 64)).expand(4, 32_768, 64)
    with torch.no_grad():
        assert LSWM(64, init="long_memory")(x)[1].c.abs().max() < 1000


def test_noise_fills_no_channel():
    c = LSWM(64, init="long_memory", input_limit=None)(torch.randn(8, 1024, 64))[1].c
    assert c.std(1).max() < 1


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
