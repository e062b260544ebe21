"""Cuts kernels of any length down to what backends take, and carries their gradients back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.tensors import cast
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.reference import wrap


def fit(call: Call) -> Call:
    """The same convolution, with the dtypes and lengths that the backends' contract asks."""
    u, kernel, skip, pre_gate, post_gate, reverse, circular, resets, bias, activation = call
    length, dtype = u.shape[2], torch.promote_types(u.dtype, torch.float32)
    kernel, skip, reverse = cast(kernel, dtype), cast(skip, dtype), cast(reverse, dtype)
    bias = cast(bias, dtype)
    # An exported program does not check the dtypes of its inputs.
    pre_gate, post_gate = cast(pre_gate, u.dtype), cast(post_gate, u.dtype)
    if overlap(call):
        kernel = wrap(kernel, length)
        if reverse is not None:
            kernel, reverse = kernel + wrap(reverse, length).flip(1), None
    elif kernel.shape[1] > length:
        kernel = kernel[:, :length]
    elif kernel.shape[1] == 0:
        kernel = pad(kernel, (0, 1))
    if reverse is not None:
        reverse = reverse[:, : length - 1] if length > 1 and reverse.shape[1] else None
    return Call(u, kernel, skip, pre_gate, post_gate, reverse, circular, resets, bias, activation)


def overlap(call: Call) -> bool:
    """Whether two taps read the same position. `fit` then folds both kernels into the first."""
    return call.circular and max(call.lookbehind, 0) + call.lookahead >= call.u.shape[2]


def unfit(gradients: Gradients, call: Call, wanted: list[bool]) -> list[Tensor | None]:
    """The wanted gradients of `call`'s kernels, skip and bias, from `fit(call)`'s."""
    if gradients.kernel is not None and overlap(call):
        laps = max(call.kernel.shape[1], call.lookahead) // call.u.shape[2] + 1
        gradients = gradients._replace(
            kernel=gradients.kernel.repeat(1, laps),
            reverse_kernel=gradients.kernel.flip(1).repeat(1, laps),
        )
    _, wants_kernel, wants_skip, _, _, wants_reverse, wants_bias = wanted
    return [
        _shaped_like(call.kernel, gradients.kernel) if wants_kernel else None,
        _shaped_like(call.skip, gradients.skip) if wants_skip else None,
        _shaped_like(call.reverse_kernel, gradients.reverse_kernel) if wants_reverse else None,
        _shaped_like(call.bias, gradients.bias) if wants_bias else None,
    ]


def _shaped_like(operand: Any, gradient: Tensor | None) -> Tensor:
    """Taps that reach nothing get a gradient of zero."""
    if gradient is None:
        return torch.zeros_like(operand, memory_format=torch.contiguous_format)
    if gradient.shape != operand.shape:
        gradient = pad(gradient, (0, operand.shape[-1] - gradient.shape[-1]))
    return cast(gradient, operand.dtype)
