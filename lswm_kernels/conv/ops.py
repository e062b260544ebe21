"""The convolution's ops: flat arguments in, a call record to a backend, tensors out.

Nothing but inputs is saved for the backward.

Calls whose `resets` the host may read have ops of their own, named `packed`. Those have the tag
that keeps them out of `torch.compile`'s CUDA graphs. Other calls stay in the graphs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.ops import define, differentiable, final_derivative
from lswm_kernels.conv import backends
from lswm_kernels.conv.backends import documents, taps
from lswm_kernels.conv.backends.contract import Call, Gradients, Sweeps, empty_rows, is_channel_last
from lswm_kernels.conv.in_place import gradient_place

# The operands, as `Gradients` and `wanted` order them. In a signature, the
# bias comes after the options, because stored programs do not pass it.
_U, _KERNEL, _SKIP, _PRE_GATE, _POST_GATE, _REVERSE, _BIAS = range(7)
_ROWS, _TAPS = (_U, _PRE_GATE, _POST_GATE), (_KERNEL, _SKIP, _REVERSE)
# What each operand's gradient reads, in a call with no activation.
_READS = {
    _U: {*_TAPS, _PRE_GATE, _POST_GATE},
    _PRE_GATE: {*_TAPS, _U, _POST_GATE},
    _POST_GATE: {*_TAPS, _U, _PRE_GATE, _BIAS},
    _BIAS: {_POST_GATE},
} | {index: set(_ROWS) for index in _TAPS}


def _run_forward(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    reverse_kernel: Tensor | None,
    circular: bool,
    backend: str | None,
    resets: Tensor | None = None,
    channel_major: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    _refuse_capture_of(resets, u.device)
    chosen, y = _choose(backend, u), empty_rows(u, channel_major)
    if y.numel():
        call = Call(
            u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, resets, bias, activation
        )
        chosen.forward(taps.fit(call), y)
    return y


def _run_backward(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    reverse_kernel: Tensor | None,
    dy: Tensor,
    wanted: list[bool],
    circular: bool,
    backend: str | None,
    resets: Tensor | None = None,
    channel_major: bool = False,
    channel_last: Sequence[bool] | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each operand's gradient, or an empty tensor where it is not wanted."""
    call = Call(
        u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, resets, bias, activation
    )
    du, dpre_gate, dpost_gate = _empty_row_gradients(dy, wanted, channel_major, channel_last)
    dkernel, dskip, *others = _differentiate(call, dy, wanted, backend, du, dpre_gate, dpost_gate)
    return _or_empty(dy, du, dkernel, dskip, dpre_gate, dpost_gate, *others)


def _run_backward_into(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    reverse_kernel: Tensor | None,
    dy: Tensor,
    wanted: list[bool],
    circular: bool,
    backend: str | None,
    resets: Tensor | None,
    du: Tensor | None,
    dpre_gate: Tensor | None,
    dpost_gate: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For `in_place`: fills the gradients of u and the gates, and returns the others."""
    call = Call(
        u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, resets, bias, activation
    )
    return _or_empty(dy, *_differentiate(call, dy, wanted, backend, du, dpre_gate, dpost_gate))


def _or_empty(like: Tensor, *gradients: Tensor | None) -> Any:
    return tuple([like.new_empty(0) if gradient is None else gradient for gradient in gradients])


def _refuse_capture_of(resets: Tensor | None, device: torch.device) -> None:
    """`documents` refuses others, if a backend turns out to need them on the host."""
    if resets is not None and resets.is_cpu:
        documents.refuse_capture_of_resets(device)


def _choose(backend: str | None, u: Tensor) -> Sweeps:
    return backends.select(backend, u.device, u.dtype, u.shape[2])


def _empty_row_gradients(
    dy: Tensor, wanted: list[bool], channel_major: bool, channel_last: Sequence[bool] | None
) -> list[Tensor | None]:
    """For u and the gates. Each is channel-last if its operand is, and otherwise lies as y does."""
    return [
        empty_rows(dy, channel_major, last) if wanted[index] else None
        for index, last in zip(_ROWS, channel_last or (False,) * 3, strict=True)
    ]


def _differentiate(
    call: Call, dy: Tensor, wanted: list[bool], backend: str | None, *rows: Tensor | None
) -> list[Tensor | None]:
    """Writes the gradients of u and the gates to `rows`, and returns the others."""
    _refuse_capture_of(call.resets, dy.device)
    du, dpre_gate, dpost_gate = rows
    if not dy.numel():
        return taps.unfit(Gradients(du, None, None, dpre_gate, dpost_gate, None), call, wanted)
    _, wants_kernel, wants_skip, _, _, wants_reverse, wants_bias = wanted
    fitted = taps.fit(call)
    gradients = Gradients(
        du,
        _empty_if(wants_kernel or (wants_reverse and taps.overlap(call)), fitted.kernel),
        _empty_if(wants_skip, fitted.skip),
        dpre_gate,
        dpost_gate,
        _empty_if(wants_reverse, fitted.reverse_kernel),
        _empty_if(wants_bias, fitted.bias),
    )
    _choose(backend, call.u).backward(fitted, dy, gradients)
    return taps.unfit(gradients, call, wanted)


def _empty_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return like.new_empty(like.shape) if wanted and like is not None else None


def _fake_forward(u: Tensor, *others: Any) -> Tensor:
    return empty_rows(u, channel_major=others[-3])


def _fake_tap_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    dy, wanted = arguments[6:8]
    operands = *arguments[:_BIAS], arguments[-2]
    return _or_empty(dy, *(_empty_if(wanted[index], operands[index]) for index in (*_TAPS, _BIAS)))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, wanted, *_, channel_major, channel_last = arguments[6:-2]
    du, dpre_gate, dpost_gate = _empty_row_gradients(dy, wanted, channel_major, channel_last)
    dkernel, dskip, *others = _fake_tap_gradients(*arguments)
    return _or_empty(dy, du, dkernel, dskip, dpre_gate, dpost_gate, *others)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, ctx.circular, ctx.backend, resets, ctx.channel_major, bias, ctx.activation = inputs
    operands.append(bias)
    rows = [operands[index] for index in _ROWS]
    ctx.wanted = [*ctx.needs_input_grad[:_BIAS], ctx.needs_input_grad[len(inputs) - 2]]
    ctx.channel_last = [x is not None and is_channel_last(x) for x in rows]
    ctx.places = [gradient_place(x) for x in rows]
    read = {index for own, reads in _READS.items() if ctx.wanted[own] for index in reads}
    if ctx.activation is not None:  # its slope depends on all that the gradient of post_gate reads
        read |= _READS[_POST_GATE]
    ctx.unsaved = {}
    for index in _READS.keys() - read:
        if (operand := operands[index]) is not None:
            ctx.unsaved[index], operands[index] = (operand.shape, operand.dtype), None
    ctx.save_for_backward(*operands, resets)


def _backward(backward_op: Any, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *operands, resets = ctx.saved_tensors
    for index, (shape, dtype) in ctx.unsaved.items():  # a stand-in gives the shape and the dtype
        operands[index] = dy.new_empty((), dtype=dtype).expand(shape)
    epilogue = operands.pop(), ctx.activation
    arguments = (*operands, dy, ctx.wanted, ctx.circular, ctx.backend, resets)
    layout = ctx.channel_major, ctx.channel_last
    places = [place and place(dy) for place in ctx.places]
    if any(place is not None for place in places):
        du, dpre_gate, dpost_gate = rows = [
            empty_rows(dy, ctx.channel_major, last)
            if place is None and ctx.wanted[index]
            else place
            for index, place, last in zip(_ROWS, places, ctx.channel_last, strict=True)
        ]
        dkernel, dskip, *others = _gradients_into(*arguments, *rows, *epilogue)
        gradients = du, dkernel, dskip, dpre_gate, dpost_gate, *others
    else:
        gradients = backward_op(*arguments, *layout, *epilogue)
    wanted = [x if wants else None for x, wants in zip(gradients, ctx.wanted, strict=True)]
    return (*wanted[:_BIAS], None, None, None, None, wanted[_BIAS], None)


def _define(name: str, tags: Sequence[torch.Tag] = ()) -> Any:
    backward_op = final_derivative(f"{name}_backward", _run_backward, _fake_backward, tags)
    backward = partial(_backward, backward_op)
    return differentiable(name, _run_forward, _fake_forward, _setup_context, backward, tags)


convolution = _define("fft_conv")
packed_convolution = _define("fft_conv_packed", [torch.Tag.cudagraph_unsafe])
_gradients_into = define(
    "fft_conv_backward_into",
    _run_backward_into,
    _fake_tap_gradients,
    mutates=("du", "dpre_gate", "dpost_gate"),
)
