"""Launch plans, for calls too large to run."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lswm_kernels.conv.backends.cuda.arguments import Pipeline, SplitRows
from lswm_kernels.conv.backends.cuda.plan import MAX_LENGTH, Form, Problem, make_plan
from tests.conv.cuda_backend.dry_run import kernels, launches
from tests.harness.targets import H100, NVIDIA, RTX_4090

each_gpu = pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm_{limits.arch}")
POWERS_AND_NEIGHBOURS = [2**log + step for log in range(1, 23) for step in (-1, 0, 1)][:-1]


@st.composite
def problems(draw):
    length = draw(st.sampled_from(POWERS_AND_NEIGHBOURS) | st.integers(1, MAX_LENGTH))
    circular, backward, own_skips = (draw(st.booleans()) for _ in range(3))
    behind = draw(st.just(length - 1) | st.integers(0, length - 1))
    ahead = draw(st.integers(0, length - 1 - circular * behind))
    rows, filters = draw(st.integers(1, 2**32)), draw(st.integers(1, 4096))
    return Problem(rows, filters, length, behind, ahead, circular, backward, own_skips=own_skips)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(problems(), st.sampled_from(NVIDIA))
def test_windows_cover_the_row_and_hold_all_that_it_reads(problem, limits):
    plan, length = make_plan(problem, limits), problem.length
    (per_row, hop, lead, *_), size = plan.windows, 2 << plan.log_size
    assert (per_row - 1) * hop < length <= per_row * hop
    before, after = problem.lookbehind, problem.lookahead
    before, after = (after, before) if problem.backward else (before, after)
    if plan.form == Form.HALVES:
        assert not problem.circular and not problem.backward and (per_row, hop) == (2, size // 2)
    elif plan.owns_whole_rows and lead == 0:
        assert not problem.circular and length + max(before, after) <= size
    else:
        assert before <= lead and lead + hop + after <= size and hop % 2 == lead % 2 == 0
    assert 1 <= plan.group_rows <= problem.rows and 1 <= plan.group_filters <= problem.filters
    assert plan.group_rows * per_row <= 2**24


@pytest.mark.parametrize("length", [512, 1000, 2048, 16384])
def test_rows_that_fit_on_chip_take_one_launch_each_way(length):
    names = [kernel.name for kernel, _, _ in launches(H100, (64, 128, length))]
    forward, backward = ["spectrum", "forward"], ["spectrum", "backward", "tap_gradients"]
    assert names == [f"conv_{name}" for name in forward + backward]


@pytest.mark.parametrize(("taps", "most"), [(3, 2**11), (128, 2**11), (4096, 2**14)])
def test_short_kernels_take_small_transforms(taps, most):
    launched = kernels(H100, (64, 4, 2**22), taps)  # too few channels for the direct sums
    assert "conv_split_rows" not in {kernel.name for kernel in launched}
    assert {2 ** dict(kernel.defines)["LOG_SIZE"] <= most for kernel in launched} == {True}


def test_short_rows_share_a_block():
    _, (_, blocks, _), *_ = launches(H100, (1, 768, 64))
    assert blocks == 768 // 8


def test_few_channels_still_fill_the_gpu():
    for kernel, blocks, _ in launches(H100, (4096, 1, 2048)):
        assert blocks >= H100.multiprocessors or kernel.name in (
            "conv_spectrum",
            "conv_tap_gradients",
        )


@pytest.mark.parametrize("limits", [H100, RTX_4090], ids=["sm_90", "sm_89"])
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((64, 768, 2**14), None),
        ((8, 48, 2**17), None),
        ((20, 3, 2**22), None),
        ((600, 2, 2**22), 3),
        ((2**31 + 5, 1, 1), None),
        ((1, 2**22, 2), None),
    ],
    ids=str,
)
def test_huge_calls_stay_within_scratch_and_grid_limits(limits, shape, taps):
    for kernel, blocks, arguments in launches(limits, shape, taps):
        assert 0 < blocks < 2**31 and kernel.shared_memory <= limits.shared_memory
        # Scratch travels as a bare tensor, and the caller's tensors inside structs.
        assert (
            sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
            <= 2**21 * limits.multiprocessors * 1.5
        )
        assert all(0 <= x.value <= 2**24 for x in arguments if hasattr(x, "value"))


@each_gpu
@pytest.mark.parametrize("shape", [(8, 48, 2**15), (1, 96, 2**17), (33, 2, 2**18)], ids=str)
def test_the_three_pass_form_keeps_its_pieces_in_l2(limits, shape):
    made = launches(limits, shape, plan=f"fft{2 * shape[2]}")
    splits = [SplitRows(*x) for kernel, _, x in made if kernel.name == "conv_split_rows"]
    assert max(split.pieces.nbytes for split in splits) <= 0.75 * limits.l2_cache
    # Every row is split once forward and twice backward, in rounds that fill much of L2.
    assert sum(split.pieces.nbytes for split in splits) == 3 * 8 * math.prod(shape)
    assert len(splits) <= 2 + 3 * 8 * math.prod(shape) / (0.4 * limits.l2_cache)


@each_gpu
@pytest.mark.parametrize("shape", [(8, 48, 2**16), (1, 256, 2**20)], ids=str)
def test_a_long_forward_takes_three_launches_for_each_group_of_filters(limits, shape):
    made = launches(limits, shape, directions=[False])
    rings = [Pipeline(*x).ring for kernel, _, x in made if kernel.name == "conv_pipeline"]
    names = [kernel.name for kernel, _, _ in made]
    assert names == ["conv_split_taps", "conv_spectrum", "conv_pipeline"] * len(rings)
    assert 0 < len(rings) <= math.ceil(shape[1] * shape[2] / (20 * 2**20))
    # A split must come after the merge whose slot it takes.
    assert all(
        ring.slots > 2 * ring.lag and ring.pieces.nbytes <= limits.l2_cache for ring in rings
    )


def test_a_shared_filter_is_transformed_once():
    spectrum, forward, *_ = launches(H100, (1, 4096, 2048), sharers=16)
    assert spectrum[1] == 256 and forward[0].name == "conv_forward"
