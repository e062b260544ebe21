"""The recurrence's ops: flat arguments in, a call record to a backend, tensors out.

`segments` is the number of segments that the backward recomputes. With 0, the forward keeps what
the backend saves at every step. Otherwise it keeps x, and the states between the segments.
`dtype` is the one that autocast asks for, if it is not x's. `reversed_heads` and `lengths` are
as in `backends.contract`, and go with neither `parallel` nor several segments.
"""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.checks import check_tensor
from lswm_kernels._core.ops import differentiable, final_derivative
from lswm_kernels._core.tensors import cast, unit_stride
from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends.contract import (
    Backward,
    Forward,
    Gradients,
    Sweeps,
    as_input,
    empty_saved,
    input_dtype,
)
from lswm_kernels.recurrence.schedules import recompute
from lswm_kernels.recurrence.schedules.parallel import TimeParallel
from lswm_kernels.recurrence.state import state_dtype
from lswm_kernels.runtime import devices


def _sweeps(
    backend: str | None, parallel: bool | None, weight: Tensor, operands: torch.dtype
) -> Sweeps:
    selected = backends.select(backend, weight.device, operands, weight.shape[-1])
    # Comparing chunks makes the host wait for a GPU, which graph capture forbids.
    if parallel not in (None, True) or devices.is_capturing(weight.device):
        return selected
    return TimeParallel(selected, forced=bool(parallel))


def _operands(backend: str | None, sequence: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return backends.operand_dtype(backend, sequence.device, dtype or sequence.dtype)


def _as_weight(weight: Tensor, operands: torch.dtype, state: Tensor) -> Tensor:
    return (weight if weight.dtype == operands else cast(weight, state.dtype)).contiguous()


def _empty_outputs(
    x: Tensor, state: Tensor, operands: torch.dtype, segments: int, reversed_heads: int
) -> tuple[Tensor, Tensor]:
    """y, and what is kept."""
    y = x.new_empty((*x.shape[:2], state.shape[2]) if reversed_heads else x.shape, dtype=operands)
    if segments == 0:
        return y, empty_saved(y, operands)
    return y, state.new_empty((segments - 1, *state.shape))


def _check_agreement(
    x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, *optional: Any
) -> None:
    """A traced program skips `lswm`'s checks, and may have moved to another device since then."""
    control, input_scale, output_gain, reversed_heads, lengths = optional
    shape, device, precise = weight.shape, x.device, state_dtype(x.dtype)
    rows, features = state.shape[0], shape[-1] * (shape[0] if len(shape) == 4 else 1)
    halves = 2 if 2 * reversed_heads * shape[-1] == features == 2 * x.shape[2] else 1
    check_tensor("x", x, (rows, x.shape[1], features // halves), device=weight.device)
    if lengths is not None:
        check_tensor("lengths", lengths, (rows,), (torch.int64,), device)
    check_tensor("bias", bias, shape[:-1], (precise,), device)
    check_tensor("state", state, (rows, 5, features), (precise,), device)
    if control is not None:
        check_tensor("control", control, x.shape[:2], (torch.uint8,), device)
    if input_scale is not None:
        check_tensor("input_scale", input_scale, (2,), (precise,), device)
    if output_gain is not None:
        check_tensor("output_gain", output_gain, (), (precise,), device)


def _run_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    backend: str | None,
    parallel: bool | None,
    segments: int,
    grad_clip: float | None,
    input_scale: Tensor | None = None,
    output_gain: Tensor | None = None,
    dtype: torch.dtype | None = None,
    reversed_heads: int = 0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, the final state, and what is kept for the backward."""
    _check_agreement(
        x, weight, bias, state, control, input_scale, output_gain, reversed_heads, lengths
    )
    operands = _operands(backend, x, dtype)
    sweeps = _sweeps(backend, parallel, weight, operands)
    y, kept = _empty_outputs(x, state, operands, segments, reversed_heads)
    if y.numel() == 0:
        return y, state.clone(memory_format=torch.contiguous_format), kept
    call = Forward(
        x if segments > 1 else as_input(x, operands, input_scale),
        _as_weight(weight, operands, state),
        bias.contiguous(),
        state.contiguous(),
        unit_stride(control),
        y,
        None if segments else kept,
        unit_stride(input_scale),
        output_gain,
        reversed_heads,
        lengths if lengths is None else lengths.contiguous(),
    )
    final = recompute.forward(sweeps, call, kept) if segments > 1 else sweeps.forward(call)
    return y, final, kept


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, *rest: Any) -> Any:
    control, backend, _parallel, segments, _grad_clip, input_scale, output_gain, dtype = rest[:8]
    # A single tensor on the meta device brings a call here, and must not give a result of noise.
    _check_agreement(x, weight, bias, state, control, input_scale, output_gain, *rest[8:])
    y, kept = _empty_outputs(x, state, _operands(backend, x, dtype), segments, rest[8])
    return y, state.new_empty(state.shape), kept


def _run_backward(
    kept: Tensor,
    weight: Tensor,
    state: Tensor,
    dstate: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    control: Tensor | None,
    dy: Tensor | None,
    backend: str | None,
    parallel: bool | None,
    grad_clip: float | None,
    input_gradient: bool,
    parameter_gradients: bool,
    recomputing: bool = False,
    input_scale: Tensor | None = None,
    output_gain: Tensor | None = None,
    dtype: torch.dtype | None = None,
    reversed_heads: int = 0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, weight, bias and state; one that is not asked for is empty.

    It needs x only when `recomputing` from the states in `kept`, or with `input_scale`.
    """
    assert bias is not None
    sequence = kept if x is None else x
    operands = _operands(backend, sequence, dtype)
    sweeps = _sweeps(backend, parallel, weight, operands)
    dx = _input_gradient(sequence, state, operands, input_scale, input_gradient)
    if x is not None and not recomputing:
        x = as_input(x, operands, input_scale)
    call = Backward(
        saved=kept.contiguous(),
        weight=_as_weight(weight, operands, state),
        bias=bias.contiguous(),
        state=state.contiguous(),
        dstate=dstate.contiguous(),
        control=unit_stride(control),
        dy=unit_stride(dy),
        dx=dx if input_gradient else None,
        grad_clip=grad_clip,
        parameter_gradients=parameter_gradients,
        input_scale=input_scale,
        x=x,
        output_gain=output_gain,
        reversed_heads=reversed_heads,
        lengths=lengths if lengths is None else lengths.contiguous(),
    )
    if sequence.numel() == 0:
        dweight, dbias = _parameter_gradients(weight, state, parameter_gradients)
        result = Gradients(call.dstate.clone(), dweight.zero_(), dbias.zero_())
    elif recomputing:
        result = recompute.backward(sweeps, call, operands)
    else:
        result = sweeps.backward(call)
    if result.weight is None or result.bias is None:
        return dx, *_parameter_gradients(weight, state, wanted=False), result.state
    return dx, result.weight, result.bias, result.state


def _fake_backward(
    kept: Tensor, weight: Tensor, state: Tensor, dstate: Tensor, x: Tensor | None, *rest: Any
) -> Any:
    _bias, _control, _dy, backend, _parallel, _clip, input_gradient, parameter_gradients = rest[:8]
    _recomputing, input_scale, _gain, dtype = rest[8:12]
    sequence = kept if x is None else x
    operands = _operands(backend, sequence, dtype)
    return (
        _input_gradient(sequence, state, operands, input_scale, input_gradient),
        *_parameter_gradients(weight, state, parameter_gradients),
        state.new_empty(state.shape),
    )


def _input_gradient(
    sequence: Tensor, state: Tensor, operands: torch.dtype, input_scale: Tensor | None, wanted: bool
) -> Tensor:
    rows, steps, _ = sequence.shape
    shape = (rows, steps, state.shape[2]) if wanted else (0,)
    return sequence.new_empty(shape, dtype=input_dtype(sequence, operands, input_scale))


def _parameter_gradients(weight: Tensor, state: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    shapes = (weight.shape, weight.shape[:-1]) if wanted else ((0,), (0,))
    return state.new_empty(shapes[0]), state.new_empty(shapes[1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, state, control, backend, parallel, segments, grad_clip, *scales = inputs[:11]
    ctx.dtype, reversed_heads, lengths = inputs[11:]
    ctx.reversal = reversed_heads and (reversed_heads, x.shape[2] < state.shape[2])
    if scales[0] is None and segments == 0:
        x = None
    # These are a module's buffers, which DDP overwrites at each call.
    scales = [None if scale is None else scale.clone() for scale in scales]
    # Autograd counts `kept` as a differentiable output. That links the backward to every input, so
    # that a second derivative is sure to reach its error.
    ctx.save_for_backward(output[2], weight, state, x, bias, control, lengths, *scales)
    ctx.options, ctx.recomputing = (backend, parallel, grad_clip), bool(segments > 0)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, dstate: Tensor | None, _dkept: Any) -> tuple[Any, ...]:
    kept, weight, state, x, bias, control, lengths, *scales = ctx.saved_tensors
    if dstate is None:
        dstate = torch.zeros_like(state)
    needed = ctx.needs_input_grad
    tensors = (kept, weight, state, dstate, x, bias, control, dy)
    wanted = (needed[0], needed[1] or needed[2])
    rest = (*ctx.options, *wanted, ctx.recomputing, *scales, ctx.dtype)
    if not ctx.reversal:
        gradients = _gradients(*tensors, *rest)
    else:
        reversed_heads, shares_x = ctx.reversal
        dx, *others = _gradients(*tensors, *rest, reversed_heads, lengths)
        gradients = [torch.add(*dx.chunk(2, 2)) if shares_x and needed[0] else dx, *others]
    return *[x if wants else None for x, wants in zip(gradients, needed, strict=False)], *[
        None
    ] * 10


recurrence = differentiable("lswm", _run_forward, _fake_forward, _setup_context, _backward)
_gradients = final_derivative("lswm_backward", _run_backward, _fake_backward)
