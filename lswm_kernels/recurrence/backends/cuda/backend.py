"""Turns calls into launches of the kernels in csrc/cuda/recurrence."""

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.cuda import kernels, plan
from lswm_kernels.recurrence.backends.cuda.arguments import (
    BackwardParameters,
    ForwardParameters,
    PackedWeights,
    PackParameters,
    Sequence,
    Sizes,
    Strides,
    TapePlanes,
)
from lswm_kernels.recurrence.backends.cuda.kernels import SAVED_FIELDS
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.call import Backward, Forward, Gradients
from lswm_kernels.runtime import cuda, devices


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    if reason := cuda.unavailable(device):
        return reason
    if dtype not in cuda.ELEMENTS:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    limits = devices.limits_of(device)
    if width > plan.widest(limits):
        return (
            f"on sm_{limits.arch} it takes heads up to width {plan.widest(limits)}, not {width}; "
            'use more heads, or backend="triton"'
        )
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    return plan.concurrent_rows(devices.limits_of(device), dtype, heads, width)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def saved_size(dtype: torch.dtype, heads: int, width: int) -> int:
    return SAVED_FIELDS * heads * width


def saved_state(saved: Tensor, heads: int, width: int) -> Tensor:
    return saved.unflatten(-1, (-1, SAVED_FIELDS))[..., :4].mT


def forward(call: Forward) -> Tensor:
    rows, _, heads, width = call.sizes
    device = call.x.device
    limits = devices.limits_of(device)
    chosen = plan.plan(limits, call.x.dtype, rows, heads, width)
    parameters = ForwardParameters(
        sizes=_sizes(call, chosen),
        packed=_packed(call, chosen.layout, transposed=False),
        bias=call.bias,
        first_state=call.state,
        control_tensor=_control_words(call.control),
        x_tensor=_in_whole_words(call.x, width),
        y_tensor=_sequence(call.y, width),
        saved_tensor=_sequence(call.saved, SAVED_FIELDS * width),
        last_state=torch.empty_like(call.state),
    )
    controlled = call.control is not None
    kernel = kernels.sweep(chosen.layout, limits, backward=False, controlled=controlled)
    cuda.launch(kernel, device, chosen.blocks, *parameters)
    return parameters.last_state


def backward(call: Backward) -> Gradients:
    rows, steps, heads, width = call.sizes
    device = call.saved.device
    limits = devices.limits_of(device)
    chosen = plan.plan(limits, call.saved.dtype, rows, heads, width)
    # The kernel stores features in pairs, and the fastest GEMMs want them in eights.
    tape = Tape(call.saved, heads, width + -width % 8) if call.parameter_gradients else None
    parameters = BackwardParameters(
        sizes=_sizes(call, chosen),
        packed=_packed(call, chosen.layout, transposed=True),
        first_state=call.state,
        last_gradient=call.dstate,
        control_tensor=_control_words(call.control),
        saved_tensor=_sequence(call.saved, SAVED_FIELDS * width),
        dy_tensor=_in_whole_words(call.dy, width),
        dx_tensor=_sequence(call.dx, width),
        planes=_tape_planes(tape, steps),
        first_gradient=torch.empty_like(call.dstate),
        clip=float(call.grad_clip or 0),
    )
    options = {"controlled": call.control is not None, "clipped": call.grad_clip is not None}
    kernel = kernels.sweep(chosen.layout, limits, backward=True, **options)
    cuda.launch(kernel, device, chosen.blocks, *parameters)
    if tape is None:
        return Gradients(parameters.first_gradient)
    dweight, dbias = tape.gradients()
    return Gradients(
        parameters.first_gradient,
        dweight[..., :width, :width].contiguous().view_as(call.weight),
        dbias[..., :width].contiguous().view_as(call.bias),
    )


def _sizes(call: Forward | Backward, chosen: plan.Plan) -> Sizes:
    sizes = Sizes(*call.sizes, chosen.rows_per_team)
    if sizes.steps > plan.MOST_STEPS:
        raise ValueError(
            f"the CUDA kernels take up to {plan.MOST_STEPS:,} steps a call, not {sizes.steps:,}; "
            "pass the state from one call to the next"
        )
    return sizes


def _packed(call: Forward | Backward, layout: plan.Layout, *, transposed: bool) -> PackedWeights:
    """Made anew for each sweep, because optimisers change the weights."""
    weight, (_, _, heads, width) = call.weight, call.sizes
    tile_bytes = layout.cluster * layout.threads * kernels.TILE_BYTES
    packed = PackedWeights(
        tiles=weight.new_empty(heads, layout.tiles, tile_bytes, dtype=torch.uint8),
        scales=weight.new_empty(heads, 6, layout.width * layout.split, dtype=torch.float32),
    )
    output_stride, input_stride = (1, width) if transposed else (width, 1)
    parameters = PackParameters(weight, width, output_stride, input_stride, packed)
    octets = heads * layout.width // 8
    cuda.launch(kernels.pack(layout, weight.dtype), weight.device, octets, *parameters)
    return packed


def _sequence(tensor: Tensor | None, head_stride: int) -> Sequence:
    if tensor is None:
        return Sequence()
    size, strides = tensor.itemsize, tensor.stride()
    return Sequence(tensor, Strides(strides[0] * size, strides[1] * size, head_stride * size))


def _control_words(control: Tensor | None) -> Sequence:
    return _sequence(None if control is None else control.int().contiguous(), 0)


def _in_whole_words(tensor: Tensor | None, width: int) -> Sequence:
    """x or dy, copied if a pair of features could straddle what the kernel fetches at once."""
    if tensor is None:
        return Sequence()
    offsets = (tensor.data_ptr() // tensor.itemsize, tensor.stride(0), tensor.stride(1), width)
    if tensor.dtype == torch.float32 or not any(offset % 2 for offset in offsets):
        return _sequence(tensor, width)
    by_head = tensor.unflatten(2, (-1, width))
    padded = tensor.new_zeros(*by_head.shape[:3], width + width % 2)
    padded[..., :width] = by_head
    return _sequence(padded, padded.stride(2))


def _tape_planes(tape: Tape | None, steps: int) -> TapePlanes:
    if tape is None:
        return TapePlanes()
    _, head, step, _ = (stride * tape.errors.itemsize for stride in tape.errors.stride())
    strides = Strides(row=steps * step, step=step, head=head)
    return TapePlanes(tape.errors.unbind(), tape.operands.unbind(), strides)  # type: ignore[arg-type]
