"""The convolution on the fused C++ kernels of csrc/cpu/conv. The structs are those of conv.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.tensors import unit_stride
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.runtime import cpu
from lswm_kernels.runtime.devices import MissingSoftware
from lswm_kernels.runtime.structs import pack

ELEMENTS = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2}
LEAST_THREADED = 2**13  # values in u; fewer take less time than waking another thread


class ConvRows(NamedTuple):
    data: Tensor | None = None
    sample_stride: int = 0
    channel_stride: int = 0
    position_stride: int = 0


class ConvTaps(NamedTuple):
    data: Tensor | None = None
    stride: int = 0
    length: int = 0


class ConvScalars(NamedTuple):
    data: Tensor | None = None
    stride: int = 0
    size: int = 0


class ConvOperands(NamedTuple):
    u: ConvRows
    pre_gate: ConvRows
    post_gate: ConvRows
    kernel: ConvTaps
    reverse_kernel: ConvTaps
    skip: ConvScalars
    bias: ConvScalars


class ConvCall(NamedTuple):
    element: int
    batch: int
    channels: int
    length: int
    filters: int
    circular: bool
    activation: int
    resets: Tensor | None
    threads: int
    operands: ConvOperands


class ConvForward(NamedTuple):
    call: ConvCall
    y: ConvRows


class ConvBackward(NamedTuple):
    call: ConvCall
    dy: ConvRows
    gradients: ConvOperands


_NO_ROWS, _NO_TAPS, _NO_SCALARS = ConvRows(), ConvTaps(), ConvScalars()


def unsupported(device: torch.device, dtype: torch.dtype, length: int) -> str | None:
    if device.type != "cpu":
        return f"it needs CPU tensors, and they are on {device}"
    reason = cpu.unavailable()
    return MissingSoftware(reason) if reason else None


def forward(call: Call, y: Tensor) -> None:
    arguments = ConvForward(_call(call, call.u, call.pre_gate, call.post_gate, True), _rows(y))
    cpu.call("conv_forward", pack(arguments), threaded=arguments.call.threads > 1)


def backward(call: Call, dy: Tensor, gradients: Gradients) -> None:
    arguments = ConvBackward(
        _call(call, *gradients.rows_read(call), gradients.needs_f or call.activation is not None),
        _rows(dy),
        ConvOperands(
            _rows(gradients.u),
            _rows(gradients.pre_gate),
            _rows(gradients.post_gate),
            _taps(gradients.kernel),
            _taps(gradients.reverse_kernel),
            _scalars(gradients.skip),
            _scalars(gradients.bias),
        ),
    )
    cpu.call("conv_backward", pack(arguments), threaded=arguments.call.threads > 1)


def _call(
    call: Call, u: Tensor | None, pre_gate: Tensor | None, post_gate: Tensor | None, reads_f: bool
) -> ConvCall:
    batch, channels, length = call.u.shape
    return ConvCall(
        ELEMENTS[call.u.dtype],
        batch,
        channels,
        length,
        call.kernel.shape[0],
        call.circular,
        ACTIVATIONS[call.activation],
        None if call.resets is None else call.resets.contiguous(),
        torch.get_num_threads() if batch * channels * length >= LEAST_THREADED else 1,
        ConvOperands(
            _rows(u),
            _rows(pre_gate),
            _rows(post_gate),
            _taps(call.kernel, reads_f),
            _taps(call.reverse_kernel, reads_f),
            _scalars(call.skip if reads_f else None),
            _scalars(call.bias),
        ),
    )


def _rows(rows: Tensor | None) -> ConvRows:
    if rows is None:
        return _NO_ROWS
    sample_stride, channel_stride, position_stride = rows.stride()
    if position_stride != 1 and (channel_stride != 1 or position_stride == 0):
        return _rows(unit_stride(rows))
    return ConvRows(rows, sample_stride, channel_stride, position_stride)


def _taps(taps: Tensor | None, used: bool = True) -> ConvTaps:
    if taps is None:
        return _NO_TAPS
    if not used:
        return ConvTaps(length=taps.shape[1])
    taps = unit_stride(taps)
    return ConvTaps(taps, taps.stride(0), taps.shape[1])


def _scalars(values: Tensor | None) -> ConvScalars:
    return _NO_SCALARS if values is None else ConvScalars(values, values.stride(0), len(values))
