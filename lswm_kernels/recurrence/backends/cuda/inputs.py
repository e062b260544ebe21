"""Launches inputs.cu, which scales, rounds and reverses x before a sweep, and finishes dx after."""

import functools

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends import trial
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.cuda import kernels
from lswm_kernels.recurrence.backends.cuda.arguments import (
    InputsCall,
    Sequence,
    control_words,
    reversal_of,
    sequence,
)
from lswm_kernels.runtime import ceil_div, cuda, self_test

_MOST_VECTORS = 2**31 - 2**8  # heads at a step, which one launch counts in 32 bits


def are_needed(call: Forward | Backward) -> bool:
    return call.input_scale is not None or call.reversed_heads > 0


def require(call: Forward | Backward, x: Tensor) -> None:
    """Tests the kernel, which must happen before anything of the call is written."""
    dtypes = x.dtype, call.operand.dtype
    make_trial = functools.partial(trial.of_inputs, *dtypes, x.device, _both_ways)
    self_test.require(x.device, kernels.inputs(*dtypes), cuda.compiler.version, make_trial)


def empty_swept(call: Forward | Backward) -> Tensor:
    """[B, T, H, d], and one more feature of zeros if the sweep's pairs need that."""
    (rows, steps, heads, width), like = call.sizes, call.operand
    odd = width % (4 // like.itemsize)
    return (like.new_zeros if odd else like.new_empty)((rows, steps, heads, width + odd))


def prepare(call: Forward) -> Tensor:
    """x as the forward sweep reads it."""
    swept = empty_swept(call)
    _launch(call, call.x, swept, None)
    return swept


def finish(call: Backward, swept: Tensor) -> None:
    """Fills `call.dx` from what the backward sweep wrote."""
    assert call.dx is not None
    # Without a scale, x is read but has no effect, so any tensor of its kind will do.
    _launch(call, call.dx if call.x is None else call.x, swept, call.dx)


def _launch(call: Forward | Backward, x: Tensor, swept: Tensor, dx: Tensor | None) -> None:
    (rows, steps, heads, width), kernel = call.sizes, kernels.inputs(x.dtype, swept.dtype)
    in_fours = width % 4 == 0 and _is_in_fours(x) and (dx is None or _is_in_fours(dx))
    lanes = min(32, 1 << (width // (4 if in_fours else 1) - 1).bit_length())
    if steps * heads > _MOST_VECTORS:
        raise ValueError(
            f"the CUDA kernels scale up to {_MOST_VECTORS // heads:,} steps of {heads} heads a "
            f"call, not {steps:,}; pass the state from one call to the next"
        )
    most_rows = _MOST_VECTORS // (steps * heads)
    for first in range(0, rows, most_rows):
        count, some = min(most_rows, rows - first), functools.partial(_rows_from, first)
        arguments = InputsCall(
            *(count, steps, heads, width, x.shape[2] // width, lanes, in_fours),
            reversal=reversal_of(call)._replace(lengths=some(call.lengths)),
            input_scale=call.input_scale,
            control=Sequence() if dx is None else control_words(some(call.control)),
            x=sequence(some(x), width),
            swept=sequence(some(swept), swept.stride(2)),
            dx=sequence(some(dx), width),
        )
        blocks = ceil_div(count * steps * heads, kernel.threads // lanes)
        cuda.launch(kernel, x.device, blocks, arguments)


def _rows_from(first: int, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or first == 0 else tensor[first:]


def _is_in_fours(tensor: Tensor) -> bool:
    return (tensor.data_ptr() // tensor.itemsize | tensor.stride(0) | tensor.stride(1)) % 4 == 0


def _both_ways(forward: Forward, backward: Backward, gradient: Tensor) -> Tensor:
    """For the trial. Returns the prepared x, and fills dx from the prepared x's `gradient`."""
    _, _, heads, width = forward.sizes
    swept = empty_swept(backward)
    swept[..., :width] = gradient.unflatten(2, (heads, width))
    finish(backward, swept)
    return torch.flatten(prepare(forward)[..., :width], 2)
