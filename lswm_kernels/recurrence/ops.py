"""The recurrence as two custom ops: flat arguments in, a call record to a backend, tensors out.

Stored programs hold these schemas, so a schema may only gain arguments that have defaults.

`segments` is the number of segments that the backward recomputes. With 0, the forward keeps what
the backend saves at every step. Otherwise it keeps x, and the states between the segments.
`dtype` is the one that autocast asks for, if it is not x's.
"""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels.autograd import differentiable, final_derivative, refuse_tangents
from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends.contract import Sweeps
from lswm_kernels.recurrence.call import (
    Backward,
    Forward,
    Gradients,
    as_input,
    empty_saved,
    input_dtype,
)
from lswm_kernels.recurrence.schedules import recompute
from lswm_kernels.recurrence.schedules.parallel import TimeParallel
from lswm_kernels.runtime import devices
from lswm_kernels.tensors import cast, unit_stride
from lswm_kernels.validation import check_tensor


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


def _empty_kept(x: Tensor, state: Tensor, operands: torch.dtype, segments: int) -> Tensor:
    if segments == 0:
        return empty_saved(x, operands)
    return state.new_empty((segments - 1, *state.shape))


def run_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    backend: str | None,
    parallel: bool | None,
    segments: int,
    grad_clip: float | None,
    input_scale: Tensor | None,
    output_gain: Tensor | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The op, for arguments that are known to agree."""
    operands = _operands(backend, x, dtype)
    sweeps = _sweeps(backend, parallel, weight, operands)
    y, kept = x.new_empty(x.shape, dtype=operands), _empty_kept(x, state, operands, segments)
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
        input_scale,
        output_gain,
    )
    final = recompute.forward(sweeps, call, kept) if segments > 1 else sweeps.forward(call)
    return y, final, kept


@torch.library.custom_op("lswm_kernels::lswm", mutates_args=())
def forward_op(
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
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, the final state, and what is kept for the backward."""
    refuse_tangents("lswm")
    # A traced program skips `lswm`'s checks, and may have moved to another device since then.
    heads, width = (len(weight) if weight.dim() == 4 else 1), weight.shape[-1]
    check_tensor("x", x, (len(state), "T", heads * width), device=weight.device)
    check_tensor("bias", bias, weight.shape[:-1], (weight.dtype, torch.float32), x.device)
    check_tensor("state", state, ("B", 5, heads * width), (bias.dtype,), x.device)
    if control is not None:
        check_tensor("control", control, x.shape[:2], (torch.uint8,), x.device)
    if input_scale is not None:
        check_tensor("input_scale", input_scale, (2,), (bias.dtype,), x.device)
        input_scale = input_scale.contiguous()
    if output_gain is not None:
        check_tensor("output_gain", output_gain, (), (bias.dtype,), x.device)
    options = (backend, parallel, segments, grad_clip, input_scale, output_gain, dtype)
    return run_forward(x, weight, bias, state, control, *options)


@forward_op.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    # The dispatcher leaves out trailing defaults.
    _control, backend, _parallel, segments, _clip, _scale, _gain, dtype, *_ = (
        *rest,
        None,
        None,
        None,
    )
    operands = _operands(backend, x, dtype)
    kept = _empty_kept(x, state, operands, segments)
    return x.new_empty(x.shape, dtype=operands), state.new_empty(state.shape), kept


@torch.library.custom_op("lswm_kernels::lswm_backward", mutates_args=())
def backward_op(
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


@backward_op.register_fake
def _(
    kept: Tensor, weight: Tensor, state: Tensor, dstate: Tensor, x: Tensor | None, *rest: Any
) -> Any:
    _bias, _control, _dy, backend, _parallel, _clip, input_gradient, parameter_gradients = rest[:8]
    _recomputing, input_scale, _gain, dtype, *_ = *rest[8:], None, None, None, None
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
    x, weight, bias, state, control, backend, parallel, segments, grad_clip, *scales = inputs[:-1]
    ctx.dtype = inputs[-1]
    if scales[0] is None and segments == 0:
        x = None
    # These are a module's buffers, which DDP overwrites at each call.
    scales = [None if scale is None else scale.clone() for scale in scales]
    # Autograd counts `kept` as a differentiable output. That links the backward to every input, so
    # that a second derivative is sure to reach its error.
    ctx.save_for_backward(output[2], weight, state, x, bias, control, *scales)
    ctx.options, ctx.recomputing = (backend, parallel, grad_clip), bool(segments > 0)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, dstate: Tensor | None, _dkept: Any) -> tuple[Any, ...]:
    kept, weight, state, x, bias, control, *scales = ctx.saved_tensors
    if dstate is None:
        dstate = torch.zeros_like(state)
    needed = ctx.needs_input_grad
    tensors = (kept, weight, state, dstate, x, bias, control, dy)
    wanted = (needed[0], needed[1] or needed[2])
    rest = (*ctx.options, *wanted, ctx.recomputing, *scales, ctx.dtype)
    gradients = _guarded_backward(*tensors, *rest)
    return tuple([gradients[i] if need else None for i, need in enumerate(needed)])


_guarded_backward = final_derivative("lswm", backward_op)
recurrence = differentiable("lswm", forward_op, _setup_context, _gradients, run_forward)
