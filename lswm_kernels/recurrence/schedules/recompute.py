"""Keeps only the states between segments of time, and runs each segment again in the backward."""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import (
    Backward,
    Forward,
    Gradients,
    Sweeps,
    as_input,
    empty_saved,
)

# A checkpoint is 20 bytes a feature, and a step of x at least 2: under a sixth of x in all.
_SHORTEST_SEGMENT = 64
# What one segment saves is then about a quarter of x's size.
_MOST_SEGMENTS = 32
# Smaller segments would save no memory that matters, and be too short for `parallel` to pay.
_SMALLEST_SEGMENT = 2**21  # elements of x


def segment_count(x: Tensor) -> Any:
    """An int, or a symbolic one under `torch.compile`."""
    count = min(x.shape[1] // _SHORTEST_SEGMENT, x.numel() // _SMALLEST_SEGMENT)
    return max(1, min(count, _MOST_SEGMENTS))


def forward(sweeps: Sweeps, call: Forward, checkpoints: Tensor) -> Tensor:
    """Fills checkpoints [segments − 1, B, 5, D] with the state before each later segment.

    `call.x` may have any dtype and strides. It is converted a segment at a time.
    """
    assert call.y is not None
    state = call.state
    for index, steps in enumerate(_segments(call.x, checkpoints)):
        if index > 0:
            checkpoints[index - 1] = state
        part = call.over(steps)
        x = as_input(part.x, call.y.dtype, call.input_scale)
        state = sweeps.forward(part._replace(x=x, state=state))
    return state


def backward(sweeps: Sweeps, call: Backward, operands: torch.dtype) -> Gradients:
    """`call.saved` holds the forward's checkpoints, and `call.x` is as the forward got it."""
    x = call.x
    assert x is not None
    segments = list(zip(_segments(x, call.saved), [call.state, *call.saved], strict=True))
    longest = max((x[:, steps] for steps, _ in segments), key=Tensor.numel)
    as_wide_as_y = longest[..., :1].expand(-1, -1, call.state.shape[2])
    buffer = empty_saved(as_wide_as_y, operands).flatten(0, 1)
    total = Gradients(call.dstate)
    for steps, state in reversed(segments):
        part, x_part = call.over(steps), as_input(x[:, steps], operands, call.input_scale)
        saved = buffer[: x_part.shape[:2].numel()].unflatten(0, x_part.shape[:2])
        inputs = (x_part, call.weight, call.bias, state, part.control)
        scales, reversal = (call.input_scale, None), (call.reversed_heads, call.lengths)
        sweeps.forward(Forward(*inputs, None, saved, *scales, *reversal))
        x_part_if_needed = None if call.input_scale is None else x_part
        part = part._replace(saved=saved, state=state, dstate=total.state, x=x_part_if_needed)
        total = total.preceded_by(sweeps.backward(part))
    return total


def _segments(x: Tensor, checkpoints: Tensor) -> list[slice]:
    """Lengths are round numbers where they can be, so that `parallel` can cut them evenly."""
    steps, count = x.shape[1], len(checkpoints) + 1
    unit = min(_SHORTEST_SEGMENT, steps // count)
    starts = [steps * i // count // unit * unit for i in range(count)]
    return [slice(*ends) for ends in zip(starts, [*starts[1:], steps], strict=True)]
