"""Generated shapes, strides and options against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lswm_kernels import fft_conv
from tests.conv.problems import LAYOUTS, OPTIONAL, Backend, random_problem
from tests.harness.gpu import emulate
from tests.harness.targets import H100


@st.composite
def calls(draw, lengths, dtypes):
    """A problem, and the options for its `check`."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, filters, sharers = (
        draw(st.integers(1, 4)),
        draw(st.integers(4, 7)),
        draw(st.integers(1, 3)),
    )
    length, form = draw(lengths), draw(st.sampled_from(["causal", "circular", "packed"]))
    taps, reverse = (draw(st.integers(1, 40) | st.integers(1, 2 * length)) for _ in range(2))
    shape, dtype = (batch, filters * sharers, length), draw(st.sampled_from(dtypes))
    problem = random_problem(*shape, taps, reverse, dtype, circular=form == "circular")
    problem = problem.shared(filters, own_skips=draw(st.booleans()))
    if form == "packed":
        problem = replace(
            problem, resets=torch.rand(batch, length) < draw(st.integers(0, 5)) / length
        )
    if draw(st.booleans()):
        problem = problem.activated(draw(st.sampled_from([None, "silu", "gelu"])))
    problem = problem.without(*draw(st.sets(st.sampled_from([*OPTIONAL, "bias"]))))
    layout = st.sampled_from([torch.clone, *LAYOUTS.values()])
    order = iter([draw(layout) for _ in range(len(problem.inputs) + 1)])  # one for each, and dy
    return problem, {
        "wanted": draw(st.lists(st.sampled_from(list(problem.inputs)), unique=True)),
        "layout": lambda x: next(order)(x),
        "function": partial(fft_conv, channel_major=draw(st.booleans())),
    }


def repeatable(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


ANY_CALL = calls(
    st.integers(1, 150) | st.integers(1, 3000), [torch.float32, torch.float64, torch.bfloat16]
)
# Each size, framing and dtype is a kernel to compile, so these keep to a few.
SMALL_CALL = calls(st.integers(1, 64), [torch.float32])


@pytest.mark.parametrize(("backend", "examples"), [("cpu", 150), ("torch", 40)])
def test_on_a_cpu(backend, examples):
    @repeatable(examples)
    @given(ANY_CALL)
    def check(call):
        call[0].check(Backend(backend), **call[1])

    check()


@pytest.mark.emulated
@repeatable(6)
@given(SMALL_CALL)
def test_on_cuda_emulated(call):
    with emulate(replace(H100, multiprocessors=1)):
        call[0].check(Backend("cuda"), **call[1])


@pytest.mark.gpu("cuda")
@repeatable(40)
@given(calls(st.integers(1, 300), [torch.float32]))
def test_on_a_gpu(call):
    call[0].check(Backend("cuda", "cuda"), **call[1])
