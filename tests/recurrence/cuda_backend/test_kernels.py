"""Each layout against float64, with rows sharing a team. The common suite gives each its own."""

import pytest
import torch
from torch import bfloat16, float16, float32

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends import cuda
from lswm_kernels.recurrence.backends.contract import Backward, Forward, empty_saved
from lswm_kernels.recurrence.backends.torch_loop import saved_state
from lswm_kernels.recurrence.reference import Control
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100, NVIDIA, RTX_4090
from tests.recurrence.cuda_backend.variants import Variant, variants
from tests.recurrence.problems import (
    GPU_DTYPES,
    Backend,
    assert_same_bits,
    assert_within,
    long_memory_problem,
    random_problem,
)

HEADLINE = Variant(H100, bfloat16, 128, 2)
FULL = Variant(H100, bfloat16, 128, 4)
NARROW_FP32 = Variant(H100, float32, 32, 4)
CLUSTERED_FP32 = Variant(H100, float32, 128, 4)
CLUSTERED = Variant(H100, bfloat16, 256, 4)
EIGHT_SEATS = Variant(H100, bfloat16, 256, 8)
STREAMED_FP32 = Variant(RTX_4090, float32, 128, 4)
GRID = Variant(A100, bfloat16, 256, 8, 8)
GRID_FP32 = Variant(A100, float32, 256, 8, 8)
TURNS = Variant(A100, bfloat16, 256, 19, 8)  # in three, of which the last has empty seats
LARGE_CLUSTER = Variant(H100, bfloat16, 512, 4, 18)
DISTINCT = [
    GRID,
    GRID_FP32,
    TURNS,
    Variant(A100, bfloat16, 256, 27, 16),
    LARGE_CLUSTER,
    Variant(H100, bfloat16, 384, 4, 18),  # a cluster of 12
    Variant(RTX_4090, float16, 384, 16, 12),
    Variant(RTX_4090, float16, 256, 8, 4),
    Variant(RTX_4090, float16, 256, 12, 4),
    HEADLINE,
    FULL,
    NARROW_FP32,
    CLUSTERED_FP32,
    CLUSTERED,
    EIGHT_SEATS,
    STREAMED_FP32,
    Variant(A100, float32, 128, 2),
    Variant(RTX_4090, float16, 128, 4),
    Variant(H100, float16, 64, 4),
]
OTHERS = [
    pytest.param(variant, marks=pytest.mark.exhaustive)
    for target in NVIDIA
    for variant in variants(target, GPU_DTYPES)
    if (target, variant.layout) not in [(v.target, v.layout) for v in DISTINCT]
]


def problem_for(variant, steps, width=None, heads=1):
    return random_problem(variant.rows, steps, width or variant.width, heads, variant.dtype)


@pytest.mark.parametrize("variant", DISTINCT + OTHERS, ids=str)
def test_full_width(running, variant):
    """The steps go once round the rings, which are shorter in a grid."""
    with running(variant) as backend:
        problem_for(variant, 3 if variant.layout.cooperative else 6).check(backend)


@pytest.mark.parametrize("variant", DISTINCT + OTHERS, ids=str)
def test_odd_width_with_heads_and_every_option(running, monkeypatch, variant):
    """The least width of the layout. Four seats get five rows, which leaves a job nearly empty."""
    rows, heads = variant.rows + variant.rows // 4, 2
    if variant.layout.blocks > 8 and not variant.layout.cooperative:  # it takes just one job
        rows, heads = variant.rows, 1
    if variant.layout.blocks == variant.layout.seats == 4:  # rather than eight seats
        monkeypatch.setenv("LSWM_KERNELS_PLAN", "lswm:cuda:cluster4x4")
    width = max(variant.width // 2, variant.width - 128) + 1
    problem = random_problem(rows, 3, width, heads, variant.dtype).but(
        lengths=torch.tensor([3, 2, 0, 3, 3] * 8)[:rows],
        resets=torch.arange(3) == torch.arange(1, rows + 1)[:, None] % 4,
        grad_clip=1.0,
    )
    padding = torch.arange(3) >= problem.lengths[:, None]
    problem.x[padding] = problem.dy[padding] = torch.nan
    with running(variant) as backend:
        problem.check(backend)


@pytest.mark.parametrize(
    ("variant", "plan"),
    [
        (Variant(H100, bfloat16, 128, 3, 18), "cluster4x1"),
        (Variant(H100, float16, 128, 7, 10), "cluster4x4"),
        (Variant(H100, bfloat16, 256, 5, 8), "grid32x8"),
    ],
    ids=str,
)
def test_plans_that_only_a_measurement_chooses(running, monkeypatch, variant, plan):
    monkeypatch.setenv("LSWM_KERNELS_PLAN", f"lswm:cuda:{plan}")
    with running(variant) as backend:
        problem_for(variant, 6).check(backend)


@pytest.mark.parametrize("variant", [HEADLINE, FULL, NARROW_FP32, CLUSTERED_FP32, TURNS], ids=str)
def test_a_bad_row_spoils_no_other_in_its_team(running, variant):
    problem = problem_for(variant, 2)
    others = torch.arange(variant.rows) != 1
    with running(variant) as backend:
        clean = problem.solve(backend)
        problem.x[1, 0, 0], problem.dy[1, 1, 5] = torch.inf, torch.nan
        results = problem.solve(backend)
    assert results["y"][1, 1].isnan().all()
    for name in ("y", "dx", "c", "dc"):
        assert torch.equal(results[name][others], clean[name][others])


def test_a_rows_bits_do_not_depend_on_its_team(running):
    problem = problem_for(FULL, 3).but(state=None, dstate=None)
    with running(FULL) as backend:
        together = problem.solve(backend)
        alone = problem.but(x=problem.x[2:3], dy=problem.dy[2:3]).solve(backend)
    assert_same_bits(alone, {name: together[name][2:3] for name in ("y", "dx", "c")})


@pytest.mark.parametrize("variant", [FULL, CLUSTERED, CLUSTERED_FP32, GRID, TURNS], ids=str)
def test_teams_with_the_same_rows_get_the_same_bits(running, variant):
    """On a GPU, several waves of teams give a fault in memory ordering many chances to show."""
    with running(variant) as backend:
        teams, steps = (2, 2) if backend.emulated else (300, 64)
        problem = problem_for(variant, steps).but(state=None, dstate=None)
        x, dy = (rows.repeat(teams, 1, 1) for rows in (problem.x, problem.dy))
        results, alone = problem.but(x=x, dy=dy).solve(backend), problem.solve(backend)
    assert_same_bits(results, {name: torch.cat([alone[name]] * teams) for name in ("y", "dx", "c")})


def test_fp32_on_long_memory_weights(running):
    with running(Variant(H100, float32, 64, 2)) as backend:
        long_memory_problem(2, 256 if backend.emulated else 1024).check(backend)


@pytest.mark.parametrize("variant", [NARROW_FP32, GRID_FP32], ids=str)
def test_fp32_keeps_each_row_to_its_own_scale(running, variant):
    """f16 parts alone would lose the small gradients and overflow on the large ones."""
    scales = torch.tensor([1e-30, 1e-8, 1.0, 1e25] * 4)[: variant.rows, None, None]
    problem = problem_for(variant, 3)
    problem = problem.but(dy=problem.dy * scales, dstate=None)
    with running(variant) as backend:
        results, exact = problem.solve(backend), problem.exact()
    for row in range(4):
        assert relative_error(results["dx"][row], exact["dx"][row]) < 2e-6


@pytest.mark.parametrize(("cell", "weight"), [(1e7, 1.0), (1.0, 1e-12), (1e-9, 1e6)])
def test_fp32_with_states_and_weights_beyond_f16(running, cell, weight):
    """Wo c is what the output gate sees, since its bias is zero."""
    problem = problem_for(NARROW_FP32, 1)
    problem.state[1].mul_(cell)
    problem.weight[5] *= weight
    problem.weight[3] = problem.bias[3] = problem.bias[5] = 0
    with running(NARROW_FP32) as backend:
        saved = sweep_forward(problem.to(float32, backend.device))["saved"]
    c, ao = (saved[:, 0, field::8].cpu().double() for field in (0, 7))
    assert relative_error(ao, c @ problem.weight[5].double().T) < 5e-7


def sweep_forward(problem, control=None, y=None, saved=None):
    y = torch.empty_like(problem.x) if y is None else y
    saved = empty_saved(problem.x, problem.x.dtype) if saved is None else saved
    weight, bias, state = problem.weight[None], problem.bias[None], torch.stack(problem.state, 1)
    state = cuda.forward(Forward(problem.x, weight, bias.float(), state, control, y, saved))
    return {"y": y, "saved": saved, "state": state}


def sweep_both(problem, control=None, y=None, saved=None, dx=None):
    results = sweep_forward(problem, control, y, saved)
    dx = torch.empty_like(problem.x) if dx is None else dx
    state, dstate = torch.stack(problem.state, 1), torch.stack(problem.dstate, 1)
    inputs = (results["saved"], problem.weight, problem.bias.float(), state, dstate, control)
    gradients = cuda.backward(Backward(*inputs, problem.dy, dx, grad_clip=1.0))
    return results | {"dx": dx, "dstate": gradients.state, "dweight": gradients.weight}


@pytest.mark.parametrize("variant", [FULL, NARROW_FP32, GRID, TURNS], ids=str)
def test_holding_between_steps_changes_nothing(running, variant):
    """`lengths` only holds at the end, but the contract allows it anywhere."""
    runs = torch.tensor([0, 1, 0, 0, 1, 1, 0]).bool()
    with running(variant) as backend:
        problem = problem_for(variant, 7).to(variant.dtype, backend.device)
        problem.x[:, ~runs] = problem.dy[:, ~runs] = torch.nan
        control = torch.where(runs, Control.RUN, Control.HOLD).byte().expand(variant.rows, 7)
        control = control.to(backend.device)
        held = sweep_both(problem, control)
        plain = sweep_both(
            problem.but(x=problem.x[:, runs], dy=problem.dy[:, runs]), control[:, runs]
        )
    assert not held["y"][:, ~runs].any() and not held["dx"][:, ~runs].any()
    states = saved_state(held["saved"], 1, variant.width)
    assert torch.equal(states[:, 3], states[:, 1])
    assert_within(held, {"dweight": plain.pop("dweight")}, {"dweight": 1e-6})
    assert_same_bits(held | {name: held[name][:, runs] for name in ("y", "dx", "saved")}, plain)


def test_the_state_can_be_read_back_from_float16_records(running):
    variant = Variant(H100, float16, 64, 4)
    problem = problem_for(variant, 2)
    problem.state[1][:, ::2] *= 1e6
    with running(variant) as backend:
        results = sweep_forward(problem.to(float16, backend.device))
    found, state = saved_state(results["saved"][:, -1], 1, 64), results["state"][:, 1:]
    assert state.abs().max() > 1e5
    torch.testing.assert_close(found, state, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("variant", [HEADLINE, FULL, STREAMED_FP32], ids=str)
def test_slices_at_odd_addresses_are_filled_and_nothing_else(running, variant):
    width, rows = variant.width - 3, variant.rows
    with running(variant) as backend:
        problem = problem_for(variant, 2, width).to(variant.dtype, backend.device)
        control = torch.zeros(rows, 5, dtype=torch.uint8, device=backend.device)[:, 1:3]
        expected = sweep_both(problem, control)
        canvases = problem.x.new_full((4, rows + 1, 4, width + 2), 7.0)
        x, dy, y, dx = canvases[:, :rows, 1:3, 1:-1]
        saved_canvas = problem.x.new_full((rows + 1, 4, 8 * width), 7.0)
        problem = problem.but(x=x.copy_(problem.x), dy=dy.copy_(problem.dy))
        results = sweep_both(problem, control, y, saved_canvas[:rows, 1:3], dx)
    assert_same_bits(results, expected)
    canvases[:, :rows, 1:3, 1:-1] = saved_canvas[:rows, 1:3] = 7.0
    assert (canvases == 7).all() and (saved_canvas == 7).all()


@pytest.mark.parametrize(
    "variant",
    [
        Variant(H100, bfloat16, 1024, 8, 32),
        Variant(H100, bfloat16, 1024, 12, 32),
        Variant(H100, bfloat16, 2048, 16, 128),
    ],
    ids=str,
)
def test_heads_that_fill_registers_and_shared_memory(running, variant):
    with running(variant) as backend:
        problem_for(variant, 2).check(backend)


@pytest.mark.parametrize("width", [20, 100])
def test_weight_gradients_over_many_stages_and_pieces(running, width):
    """Rows of 45 steps end within a run of four, and resets and padding fall anywhere in one."""
    problem = random_problem(7, 45, width, dtype=bfloat16, scale=1.0)
    problem = problem.but(lengths=torch.randint(30, 46, (7,)), resets=torch.rand(7, 45) < 0.2)
    with running(Variant(H100, bfloat16, width, 4, 2 if width < 64 else 4)) as backend:
        problem.check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "variant",
    [HEADLINE, FULL, CLUSTERED, EIGHT_SEATS, CLUSTERED_FP32, GRID, GRID_FP32],
    ids="cuda-{}".format,
)
def test_one_sweep_each_way_with_no_bank_conflicts(variant):
    with emulate(variant.limits, count_bank_conflicts=True) as gpu:
        problem_for(variant, 1).solve(Backend("cuda", emulated=True))
    names = [kernel.name for kernel, _ in gpu.launches]
    assert names[:4] == ["lswm_pack", "lswm_forward", "lswm_pack", "lswm_backward"]
    assert names[4:] == ["lswm_gradients"] * (variant.dtype == bfloat16)
    assert not gpu.bank_conflicts
