"""What `FlopCounterMode` counts for the convolution's ops.

A real FFT of n points counts as 2.5·n·log₂ n, by the usual convention. A kernel so short that a
direct sum takes less counts as that. Gates, skips, biases and activations are left out, as torch
leaves out all elementwise work, and packed rows count as unbroken ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from lswm_kernels.conv import ops  # noqa: F401 - defines the ops

Shape = Sequence[int]
_OPS = torch.ops.lswm_kernels


def _flops(
    u: Shape, kernel: Shape, reverse_kernel: Shape | None, circular: bool, *products: bool
) -> int:
    """`products` says which of f ∗ z, f ⋆ g and z ⋆ g are computed."""
    output, dz, df = products
    (batch, channels, length), (filters, taps) = map(int, u), map(int, kernel)
    behind, ahead = min(taps, length), min(int(reverse_kernel[1]), length) if reverse_kernel else 0
    rows, size = batch * channels, length if circular else length + max(behind, ahead)
    row_transforms = (output or df) + (dz or df) + output + dz
    transforms = rows * row_transforms + filters * ((output or dz) + df)
    by_fft = transforms * 2.5 * size * math.log2(max(size, 1)) + sum(products) * rows * 3 * size
    return round(min(by_fft, sum(products) * rows * 2 * length * (behind + ahead)))


@register_flop_formula([_OPS.fft_conv, _OPS.fft_conv_packed])
def _forward(*shapes: Any, **keywords: Any) -> int:
    u, kernel, _, _, _, reverse_kernel, circular = shapes[:7]
    return _flops(u, kernel, reverse_kernel, circular, True, False, False)


@register_flop_formula(
    [_OPS.fft_conv_backward, _OPS.fft_conv_packed_backward, _OPS.fft_conv_backward_into]
)
def _backward(*shapes: Any, **keywords: Any) -> int:
    u, kernel, _, _, _, reverse_kernel, _, wanted, circular = shapes[:9]
    du, dkernel, _, dpre_gate, dpost_gate, dreverse_kernel, _ = wanted
    activated = any(name in ("silu", "gelu") for name in shapes[9:] if isinstance(name, str))
    products = dpost_gate or activated, du or dpre_gate, dkernel or dreverse_kernel
    return _flops(u, kernel, reverse_kernel, circular, *products)
