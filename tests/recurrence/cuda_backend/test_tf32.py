"""fp32 where torch allows TF32: the 16-bit kernels, with scales that keep f16 in range."""

from dataclasses import replace

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends import cuda
from lswm_kernels.recurrence.backends.cuda import plan
from lswm_kernels.recurrence.backends.cuda.layouts import TF32
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100, NVIDIA
from tests.recurrence import rounding
from tests.recurrence.cuda_backend.variants import Variant
from tests.recurrence.problems import FIELDS, assert_within, errors, random_problem

BLOCK, GRID = Variant(H100, TF32, 32, 4), Variant(A100, TF32, 256, 8, 8)
SLOW = [
    Variant(H100, TF32, 128, 2),
    Variant(H100, TF32, 128, 4),
    Variant(H100, TF32, 256, 4),
    Variant(H100, TF32, 384, 4, 18),
    Variant(A100, TF32, 256, 3, 16),  # 16 features a block, so a chunk has two scales
    Variant(A100, TF32, 256, 13, 16),
    Variant(A100, TF32, 384, 19, 12),  # turns
    Variant(H100, TF32, 1024, 12, 32),  # some tiles stay in L2
]
EVERY = [BLOCK, GRID, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in SLOW)]


@pytest.fixture(autouse=True)
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def to_tf32(a):
    """To the nearest, as cuBLAS rounds. Tensor cores alone would truncate."""
    return ((a.float().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).double()


def check(problem, backend):
    """Against an ideal TF32: float64, but for the factors of each matrix product."""
    results, exact = problem.solve(backend), problem.exact()
    cost = errors(rounding.solve(problem, factor=to_tf32, kept=torch.Tensor.double), exact)
    for group in (FIELDS, [f"d{name}" for name in FIELDS if f"d{name}" in cost]):
        cost |= {name: max(cost[other] for other in group) for name in group}
    # The two round the same values in all but a few places, so their errors are nearly equal.
    assert_within(results, exact, {name: 1.2 * error for name, error in cost.items()})
    return results, exact


@pytest.mark.parametrize("variant", EVERY, ids=str)
def test_as_accurate_as_tf32_with_rows_far_outside_f16(running, variant):
    width = variant.width - 1
    problem = random_problem(variant.rows, 3, width).but(
        lengths=torch.tensor([3, 3, 3, 3, 2, 0] * 4)[: variant.rows],
        resets=torch.rand(variant.rows, 3) < 0.2,
    )
    scales = torch.tensor([1e-30, 1e-8, 1.0, 1e25] * 5)[: variant.rows, None, None]
    with running(variant) as backend:
        results, exact = check(problem, backend)
        assert relative_error(results["y"], exact["y"]) > 1e-5
        scaled = problem.but(dy=problem.dy * scales, dstate=None)
        results, exact = scaled.solve(backend), scaled.exact()
    for row in range(min(4, variant.rows)):
        assert relative_error(results["dx"][row], exact["dx"][row]) < 2e-3


@pytest.mark.parametrize(
    "variant", [BLOCK, pytest.param(GRID, marks=pytest.mark.exhaustive)], ids=str
)
@pytest.mark.parametrize(("x", "cell", "weight"), [(1e7, 1e12, 1e-7), (1e-12, 1e-9, 1e6)])
def test_inputs_states_and_weights_beyond_f16(running, variant, x, cell, weight):
    problem = random_problem(4, 1, variant.width).but(lengths=torch.ones(4).long())
    problem.x.mul_(x), problem.state[0].mul_(x), problem.state[1].mul_(cell)
    problem.weight.mul_(weight), problem.bias.zero_()
    problem.weight[5] /= max(1, cell * weight)  # the output gate stays in its range
    with running(variant) as backend:
        results, exact = problem.solve(backend), problem.exact()
    for each in (results, exact):  # beside so large a c, y's sign is that of q, however small
        each["y"] = each["y"].abs()
    found = errors(results, exact)
    assert {name: found[name] for name in "ycqkv" if not found[name] < 2e-3} == {}
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm{limits.arch}")
def test_it_takes_every_width_that_16_bits_take(limits):
    for multiprocessors in (limits.multiprocessors, 42):
        share = replace(limits, multiprocessors=multiprocessors)
        assert plan.widest(share, TF32) == plan.widest(share, torch.float16)


def test_only_torchs_setting_turns_it_on():
    device = torch.device("cuda", 0)
    with emulate():
        assert cuda.unsupported(device, torch.float32, 2048) is None
        torch.set_float32_matmul_precision("highest")
        assert "up to width 896" in cuda.unsupported(device, torch.float32, 2048)
