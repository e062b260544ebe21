"""Scales a cell's input: by a constant gain, and down again where it is large.

The input multiplies the recurrence's own gain, so a large one makes the cell chaotic. For each head
and step, with g the gain and L the limit,

    y = x / √(1 / g² + mean(x²) / L²)

which is g·x for a small x, and has an RMS below L for any x. A limit of 0 means none. So does an
infinite one, which programs exported by release 0.2 hold.
"""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels._torch_compat import needs_dispatcher
from lswm_kernels.tensors import widened

# This far above the limit, y depends only on x's direction, to fp64's precision. Larger input is
# shrunk to this size first, so that its squares do not overflow.
_LARGEST = 2.0**30


def scaled_input(x: Tensor, input_scale: Tensor, width: int) -> Tensor:
    """x is [B, T, H·width]. `input_scale` holds g and L."""
    floor, inverse_square_limit = input_scale.pow(-2).unbind()
    slope = (inverse_square_limit / width).masked_fill(input_scale[1] == 0, 0)
    heads = x.unflatten(-1, (-1, width))
    if needs_dispatcher((x,)):
        heads = widened(heads) * _shrinkage(heads.detach().abs().amax(-1, keepdim=True), slope)
        scale = _scale(heads.square().sum(-1, keepdim=True), floor, slope)
        return (heads * scale).to(x.dtype).flatten(-2)
    return _InFewPasses.apply(heads, floor, slope)[0].flatten(-2)


def _shrinkage(largest: Tensor, slope: Tensor) -> Tensor:
    """The factor that brings a head with this largest element down to `_LARGEST`, or 1."""
    return (_LARGEST / widened(largest)).clamp(max=1).where(slope > 0, 1)


def _scale(sum_of_squares: Tensor, floor: Tensor, slope: Tensor) -> Tensor:
    # With no limit the sum may have overflowed, and 0 · inf would be NaN.
    return (floor + slope * sum_of_squares.where(slope > 0, 0)).rsqrt()


class _InFewPasses(torch.autograd.Function):
    """y = x / √(floor + slope · Σx²), in fewer passes over x than autograd would take.

    It keeps y, which `recompute` keeps anyway. The scale is an output too, so that the backward can
    itself be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, floor: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        largest = torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True)
        shrinkage = _shrinkage(largest, slope).to(x.dtype)
        y = x * shrinkage
        norm = torch.linalg.vector_norm(y, dim=-1, keepdim=True, dtype=slope.dtype)
        scale = _scale(norm.square_(), floor, slope).to(x.dtype)
        y *= scale
        scale *= shrinkage
        ctx.save_for_backward(y, scale, slope)
        return y, scale

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dscale: Tensor) -> tuple[Tensor, None, None]:
        y, scale, slope = ctx.saved_tensors
        along_y = torch.linalg.vecdot(dy, y)[..., None] + dscale * scale
        return torch.addcmul(dy, y, slope * along_y, value=-1).mul_(scale), None, None
