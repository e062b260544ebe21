"""A grid's exchange, in which each word is its own flag.

The executor lets relaxed loads return stale values, and refuses one that could return the operands
of an earlier lap. The faults here are planted in the PTX, and more in test_planted_faults.py.
"""

import re

import pytest
import torch
from torch import bfloat16, float32

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends import cuda
from lswm_kernels.recurrence.backends.contract import Forward
from lswm_kernels.recurrence.backends.cuda.plan import Plan
from tests.harness.gpu import ExecutionError, emulate
from tests.harness.targets import A100
from tests.recurrence.cuda_backend.variants import Variant
from tests.recurrence.problems import Backend, random_problem

pytestmark = pytest.mark.emulated

GRID, TURNS = Variant(A100, bfloat16, 256, 8, 8), Variant(A100, bfloat16, 256, 19, 8)
GRID_FP32 = Variant(A100, float32, 256, 8, 8)


@pytest.fixture
def shortest_ring(monkeypatch):
    """Four steps, with a fence in each."""
    ring = Plan.ring
    monkeypatch.setattr(Plan, "ring", lambda plan, steps: ring(plan, 1))


def forward(problem, variant=GRID, edit=str):
    y, state = torch.empty_like(problem.x), torch.stack(problem.state, 1)
    with emulate(variant.limits, edit=edit):
        cuda.forward(Forward(problem.x, problem.weight, problem.bias.float(), state, y=y))
    return y


def small_problem(steps, dtype=bfloat16):
    torch.manual_seed(0)
    return random_problem(1, steps, 256, dtype=dtype, scale=1.0)


def test_twice_round_the_shortest_ring(request):
    """A few stale words would hide in the error, but not beside a ring that never comes round."""
    problem = random_problem(8, 9, 256, dtype=bfloat16, scale=1.0)
    expected = forward(problem)
    assert relative_error(expected, problem.exact()["y"]) < torch.finfo(bfloat16).eps
    request.getfixturevalue("shortest_ring")
    assert torch.equal(forward(problem), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rows", "steps"), [(2, 35), (19, 23), (64, 18)])
def test_twice_round_each_ring_of_the_plan(rows, steps):
    with emulate(GRID.limits):
        random_problem(rows, steps, 256, dtype=bfloat16, scale=1.0).check(
            Backend("cuda", emulated=True)
        )


def test_the_poll_only_saves_time():
    """Without it, most loads come too early, and the second product must give the same bits."""

    def without_poll(ptx):
        poll = r"again: ld\.relaxed[^;]*;(?=[^{]*\}[^{]*?bar\.sync)(?![^{]*\}[^{]*?mma)"
        edited, count = re.subn(poll, "again: bra ended;", ptx)
        assert count == 2 * ("lswm_forward(" in ptx)
        return edited

    problem = small_problem(2)
    assert torch.equal(forward(problem, edit=without_poll), forward(problem))


@pytest.mark.parametrize(
    ("right", "wrong", "steps", "complaint"),
    [
        ("fence.acq_rel.gpu", "fence.release.gpu", 5, "from before the write"),
        ("fence.acq_rel.gpu", "fence.acquire.gpu", 5, "from before the write"),
        ("ld.relaxed.gpu.global.v4", "ld.global.v4", 1, "race"),
        ("st.relaxed.gpu", "st.relaxed.cta", 1, "race"),
        ("st.relaxed.gpu.global.b32", "st.relaxed.gpu.global.b16", 1, "race"),
    ],
    ids=["no acquire", "no release", "weak load", "narrow scope", "mixed sizes"],
)
def test_each_part_of_the_order_is_needed(shortest_ring, right, wrong, steps, complaint):
    with pytest.raises(ExecutionError, match=complaint):
        forward(small_problem(steps), edit=lambda ptx: ptx.replace(right, wrong))


def test_a_wait_for_a_word_that_never_comes_is_an_error():
    def never_sending(ptx):
        return re.sub(r"@p st\.relaxed[^;]*;", "", ptx).replace(str(2**26), "50")

    with pytest.raises(ExecutionError, match="none of the launch's tensors"):
        forward(small_problem(1), edit=never_sending)


@pytest.mark.parametrize("variant", [GRID, GRID_FP32], ids=str)
def test_no_operand_looks_empty(variant):
    """The executor's arithmetic makes one NaN only, so the edit has it make the empty word."""

    def worst_nans(ptx):
        result = r"(?:cvt\.rn\.bf16x2|mul|fma\.rn|add)\.f32\s+(%\w+)[^;]*;"
        nan = 0x7FFFFFFF if variant.dtype == float32 else 0x7FFF7FFF
        worsen = rf"{{ .reg .pred q; setp.eq.b32 q, \1, {nan}; @q mov.b32 \1, -1; }}"
        return re.sub(result, rf"\g<0> {worsen}", ptx).replace(str(2**26), "500")

    problem = random_problem(3, 1, 256, dtype=variant.dtype)
    clean = forward(problem, variant)
    problem.x[1] = torch.nan
    y = forward(problem, variant, worst_nans)
    assert y[1].isnan().all() and torch.equal(y[::2], clean[::2])


def test_operands_of_negative_zero_arrive():
    problem = small_problem(2)
    problem.x.fill_(-0.0), problem.bias.zero_()
    for field, value in zip(problem.state, (-0.0, -0.0, 1, 1, 1), strict=True):
        field.fill_(value)
    assert not forward(problem).any()
