"""Scales a cell's input: by a constant gain, and down again where it is large.

The input multiplies the recurrence's own gain, so a large one makes the cell chaotic. For each head
and step, with g the gain and L the limit,

    y = x / √(1 / g² + mean(x²) / L²)

which is g·x for a small x, and has an RMS below L for any x.
"""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels._torch_compat import needs_dispatcher
from lswm_kernels.tensors import widened


def scaled_input(x: Tensor, input_scale: Tensor, width: int) -> Tensor:
    """x is [B, T, H·width]. `input_scale` holds g and L, and L may be infinite."""
    floor, inverse_square_limit = input_scale.pow(-2).unbind()
    slope = inverse_square_limit / width
    heads = x.unflatten(-1, (-1, width))
    if needs_dispatcher((x,)):
        scale = (floor + slope * widened(heads).square().sum(-1, keepdim=True)).rsqrt()
        return (heads * scale).to(x.dtype).flatten(-2)
    return _InFewPasses.apply(heads, floor, slope)[0].flatten(-2)


class _InFewPasses(torch.autograd.Function):
    """y = x / √(floor + slope · Σx²), in half the passes over x that autograd would take.

    It keeps y, which `recompute` keeps anyway. The scale is an output too, so that the backward can
    itself be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, floor: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=slope.dtype)
        scale = torch.addcmul(floor, slope, norm.square_()).rsqrt_().to(x.dtype)
        y = x * scale
        ctx.save_for_backward(y, scale, slope)
        return y, scale

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dscale: Tensor) -> tuple[Tensor, None, None]:
        y, scale, slope = ctx.saved_tensors
        along_y = torch.linalg.vecdot(dy, y)[..., None] + dscale * scale
        return torch.addcmul(dy, y, slope * along_y, value=-1).mul_(scale), None, None
