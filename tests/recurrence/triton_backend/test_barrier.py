"""The barrier between programs: it orders their accesses, and it cannot hang."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton import plan
from lswm_kernels.recurrence.backends.triton.kernels import barrier
from tests.harness.gpu import ExecutionError, emulate
from tests.harness.targets import H100, KIB
from tests.recurrence.problems import Backend, random_problem

EMULATED = pytest.param("cpu", id="triton-emulated", marks=pytest.mark.emulated)
ON_GPU = pytest.param("cuda", id="triton-gpu", marks=pytest.mark.gpu("triton"))
ROUNDS = 20


@triton.jit
def pass_around(slots, counter, rounds, POLLS: tl.constexpr):
    """Five programs, each of which adds one to what its neighbour wrote in the round before."""
    program, lanes = tl.program_id(0), tl.arange(0, 128)
    value = lanes * 0
    for i in range(rounds):
        half = slots + i % 2 * 5 * 128
        tl.store(half + program * 128 + lanes, value + 1)
        barrier.meet(counter, 0, 5, POLLS)
        value = tl.load(half + (program + 1) % 5 * 128 + 127 - lanes, cache_modifier=".cg")


@triton.jit
def meet_in_fives(counter, rounds, POLLS: tl.constexpr):
    for _ in range(rounds):
        barrier.meet(counter, 0, 5, POLLS)


@pytest.fixture(params=[EMULATED, ON_GPU])
def device(request):
    with emulate() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def passed_around(device):
    slots = torch.zeros(2, 5, 128, dtype=torch.int32, device=device)
    counter = torch.zeros(1, dtype=torch.int64, device=device)
    pass_around[(5,)](slots, counter, ROUNDS, 2**20, launch_cooperative_grid=True)
    return slots


def test_each_program_sees_the_others_stores(device):
    assert (passed_around(device)[1] == ROUNDS).all()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("pattern", "weaker"),
    [(r"\.acq_rel", ".acquire"), (r"\.acquire", ".relaxed"), (r"bar\.sync\s+0;", "")],
    ids=["no release", "no acquire", "no barrier within a program"],
)
def test_a_weaker_barrier_is_a_race_across_the_grid(pattern, weaker):
    with (
        emulate(edit=lambda ptx: re.sub(pattern, weaker, ptx)),
        pytest.raises(ExecutionError, match="race"),
    ):
        passed_around("cpu")


def test_the_wait_for_a_missing_program_ends(device):
    counter = torch.zeros(1, dtype=torch.int64, device=device)
    meet_in_fives[(3,)](counter, ROUNDS, 100, launch_cooperative_grid=True)
    assert counter >= barrier.ABANDONED.value


@pytest.mark.emulated
def test_a_program_that_never_comes_ends_in_an_error(monkeypatch):
    def as_one_of_two_with_little_patience(ptx):
        return re.sub(r"\b6710886[34]\b", "50", ptx).replace("%nctaid.x", "2")  # was 2^26 polls

    monkeypatch.setattr(plan.Plan, "programs", 1)
    small_gpu = replace(H100, multiprocessors=4, shared_memory=14 * KIB)  # teams of two
    with (
        emulate(small_gpu, edit=as_one_of_two_with_little_patience),
        pytest.raises(RuntimeError, match="gave up waiting"),
    ):
        random_problem(9, 3, 32, dtype=torch.bfloat16).solve(Backend("triton", emulated=True))
