"""A training step copies nothing as large as its input."""

import math

import pytest
import torch

from lswm_kernels import fft_conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.in_place import split_channels
from tests.conv.layers.oracle import FP64, every_kind, make, sequence


def copied_shapes(profile, least):
    """A matrix product starts from a copy of its bias, which is not counted."""
    return [
        event.input_shapes
        for event in profile.events()
        if event.name == "aten::cat"
        or (
            event.name == "aten::copy_"
            and math.prod(event.input_shapes[0]) >= least
            and event.cpu_parent.name != "aten::addmm"
        )
    ]


@every_kind
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("padded_and_packed", [False, True])
def test_a_training_step_makes_no_full_size_copy(kind, bidirectional, padded_and_packed):
    layer = make(kind, 50, torch.float32, bidirectional=bidirectional)
    x, dy = sequence(3, 50, torch.float32).requires_grad_(), sequence(3, 50, torch.float32)
    options = (
        {"lengths": [50, 7, 31], "resets": torch.rand(3, 50) < 0.1} if padded_and_packed else {}
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        layer(x, **options).backward(dy)
    # Several kernels' results are joined by one copy, which takes under 1% of the step.
    assert len(copied_shapes(profile, x.numel())) == (getattr(layer, "channels", 1) > 1)


USES = {
    "each once": lambda q, k, v, kernel: fft_conv(k, kernel, pre_gate=v, post_gate=q),
    "one twice": lambda q, k, v, kernel: fft_conv(k, kernel, pre_gate=k, post_gate=q) * v,
    "one elsewhere too": lambda q, k, v, kernel: fft_conv(k, kernel, pre_gate=v, post_gate=q) + v,
    "one never": lambda q, k, v, kernel: fft_conv(k, kernel, pre_gate=v),
}


@pytest.mark.parametrize("use", USES)
def test_a_split_gives_the_gradient_that_chunk_gives(use):
    rows = torch.randn(2, 9, 8, dtype=torch.float64, requires_grad=True)
    kernel, dy = torch.randn(3, 8).double(), torch.randn(2, 3, 8).double()
    (expected,) = torch.autograd.grad(USES[use](*rows.chunk(3, 1), kernel), rows, dy)
    chunks = split_channels(rows, 3)
    y = USES[use](*chunks, kernel)
    # A gradient that an earlier backward pass returned is never overwritten by a later one.
    (dk,) = torch.autograd.grad(y, chunks[1], dy, retain_graph=True)
    results = [torch.autograd.grad(y, rows, n * dy, retain_graph=True)[0] / n for n in (2, 3, 4)]
    assert relative_error(dk, expected[:, 3:6]) < FP64
    assert all(relative_error(result, expected) < FP64 for result in results)
