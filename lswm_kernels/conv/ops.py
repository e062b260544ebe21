"""The convolution's custom ops and their autograd. Nothing but inputs is saved for backward.

The ops choose the backend themselves, because the choice depends on the length, which a compiled or
exported model may leave open. Stored programs name the forward op, so its schema may only gain
arguments that have defaults.

Each op has a second overload, `packed`, for calls with `resets`. The host reads those, so the
overload has the tag that keeps it out of `torch.compile`'s CUDA graphs. Other calls stay in them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.autograd import (
    differentiable,
    final_derivative,
    is_plain_backward,
    refuse_tangents,
)
from lswm_kernels.conv import backends, taps
from lswm_kernels.conv.backends.contract import Call, Gradients, Sweeps
from lswm_kernels.conv.in_place import gradient_place
from lswm_kernels.conv.layouts import empty_rows, is_channel_last
from lswm_kernels.tensors import refuse_capture

NAMES = Gradients._fields  # the operands, in the order of every signature here
TAPS = ("kernel", "skip", "reverse_kernel")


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
) -> Tensor:
    refuse_tangents("fft_conv")
    refuse_capture_of(resets, u.device)
    chosen, y = _choose(backend, u), empty_rows(u, channel_major)
    if y.numel():
        call = Call(u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, resets)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each operand's gradient, or an empty tensor where it is not wanted."""
    call = Call(u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, resets)
    rows = _empty_row_gradients(dy, wanted, channel_major, channel_last)
    gradients = _differentiate(call, dy, wanted, rows, backend)
    return tuple(dy.new_empty(0) if x is None else x for x in gradients)  # type: ignore[return-value]


def refuse_capture_of(resets: Tensor | None, device: torch.device) -> None:
    if resets is not None:
        refuse_capture(
            device,
            "the host reads `resets`, so every replay would use the same documents. "
            'Use torch.compile(mode="reduce-overhead"), which captures all the rest',
        )


def _choose(backend: str | None, u: Tensor) -> Sweeps:
    return backends.select(backend, u.device, u.dtype, u.shape[2])


def _empty_row_gradients(
    dy: Tensor,
    wanted: list[bool],
    channel_major: bool,
    channel_last: Sequence[bool] | None,
    places: Sequence[Any] = (None, None, None),
) -> list[Tensor | None]:
    """For u and the gates. Each is channel-last if its operand is, and otherwise lies as y does.

    `places` holds what `gradient_place` gave for each.
    """
    wants_u, _, _, wants_pre_gate, wants_post_gate, _ = wanted
    gradients: list[Tensor | None] = []
    for index, wants in enumerate((wants_u, wants_pre_gate, wants_post_gate)):
        gradient = places[index]() if wants and places[index] else None
        if wants and gradient is None:
            gradient = empty_rows(dy, channel_major, bool(channel_last and channel_last[index]))
        gradients.append(gradient)
    return gradients


def _differentiate(
    call: Call, dy: Tensor, wanted: list[bool], rows: list[Tensor | None], backend: str | None
) -> list[Tensor | None]:
    """The gradients in the order of NAMES. Those of u and the gates are written to `rows`."""
    refuse_capture_of(call.resets, dy.device)
    du, dpre_gate, dpost_gate = rows
    if not dy.numel():
        return taps.unfit(Gradients(du, None, None, dpre_gate, dpost_gate, None), call, wanted)
    _, wants_kernel, wants_skip, _, _, wants_reverse = wanted
    fitted = taps.fit(call)
    gradients = Gradients(
        du,
        _empty_if(wants_kernel or (wants_reverse and taps.overlap(call)), fitted.kernel),
        _empty_if(wants_skip, fitted.skip),
        dpre_gate,
        dpost_gate,
        _empty_if(wants_reverse, fitted.reverse_kernel),
    )
    _choose(backend, call.u).backward(fitted, dy, gradients)
    return taps.unfit(gradients, call, wanted)


def _empty_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return like.new_empty(like.shape) if wanted and like is not None else None


def _fake_forward(u: Tensor, *others: Any) -> Tensor:
    channel_major = len(others) == 9 and others[-1]  # the dispatcher leaves out trailing defaults
    return empty_rows(u, channel_major)


def _fake_backward(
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
) -> tuple[Tensor, ...]:
    du, dpre_gate, dpost_gate = _empty_row_gradients(dy, wanted, channel_major, channel_last)
    _, wants_kernel, wants_skip, _, _, wants_reverse = wanted
    dkernel, dskip = _empty_if(wants_kernel, kernel), _empty_if(wants_skip, skip)
    gradients = du, dkernel, dskip, dpre_gate, dpost_gate, _empty_if(wants_reverse, reverse_kernel)
    return tuple(dy.new_empty(0) if x is None else x for x in gradients)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, ctx.circular, ctx.backend, resets, ctx.channel_major = inputs
    u, _, _, pre_gate, post_gate, _ = operands
    ctx.wanted = list(ctx.needs_input_grad[: len(NAMES)])
    ctx.channel_last = [x is not None and is_channel_last(x) for x in (u, pre_gate, post_gate)]
    ctx.places = gradient_place(u), gradient_place(pre_gate), gradient_place(post_gate)
    # y is linear in u, in each gate and in the taps. So the gradient of one of these four factors
    # reads the other three, and a factor that alone wants a gradient need not be saved.
    wanted = [name for name, wants in zip(NAMES, ctx.wanted, strict=True) if wants]
    unread = TAPS if set(wanted).issubset(TAPS) else wanted if len(wanted) == 1 else ()
    ctx.unsaved = {}
    for name in unread:
        if (operand := operands[index := NAMES.index(name)]) is not None:
            ctx.unsaved[index], operands[index] = (operand.shape, operand.dtype), None
    ctx.save_for_backward(*operands, resets)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *operands, resets = ctx.saved_tensors
    for index, (shape, dtype) in ctx.unsaved.items():  # a stand-in gives the shape and the dtype
        operands[index] = dy.new_empty((), dtype=dtype).expand(shape)
    wanted, layout = ctx.wanted, (ctx.channel_major, ctx.channel_last)
    if is_plain_backward((dy, resets, *operands)):
        rows = _empty_row_gradients(dy, wanted, *layout, ctx.places)
        call = Call._make((*operands, ctx.circular, resets))
        gradients = _differentiate(call, dy, wanted, rows, ctx.backend)
    else:
        op = _gradients if resets is None else _packed_gradients
        results = op(*operands, dy, wanted, ctx.circular, ctx.backend, resets, *layout)
        gradients = [x if wants else None for x, wants in zip(results, wanted, strict=True)]
    return (*gradients, None, None, None, None)


def _overloads(name: str, body: Callable[..., Any], fake: Callable[..., Any]) -> list[Any]:
    overloads = []
    for suffix, tags in (("", []), (".packed", [torch.Tag.cudagraph_unsafe])):
        op = torch.library.custom_op(
            f"lswm_kernels::{name}{suffix}", body, mutates_args=(), tags=tags
        )
        op.register_fake(fake)
        overloads.append(op)
    return overloads


forward_op, packed_forward_op = _overloads("fft_conv", _run_forward, _fake_forward)
backward_op, packed_backward_op = _overloads("fft_conv_backward", _run_backward, _fake_backward)
_gradients = final_derivative("fft_conv", backward_op)
_packed_gradients = final_derivative("fft_conv", packed_backward_op)
convolution = differentiable("fft_conv", forward_op, _setup_context, _backward)
packed_convolution = differentiable("fft_conv", packed_forward_op, _setup_context, _backward)
