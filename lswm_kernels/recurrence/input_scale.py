"""Scales a cell's input: by a constant gain, and down again where it is large.

The input multiplies the recurrence's own gain, so a large one makes the cell chaotic. For each head
and step, with g the gain and L the limit,

    y = x / √(1 / g² + mean(x²) / L²)

which is g·x for a small x, and has an RMS below L for any x. A limit of 0 means none. So does an
infinite one, which programs exported by release 0.2 hold.
"""

import torch
from torch import Tensor

from lswm_kernels.tensors import widened

# This far above the limit, y depends only on x's direction, to fp64's precision. Larger input is
# shrunk to this size first, so that its squares do not overflow.
_LARGEST = 2.0**30


def scaled_input(x: Tensor, input_scale: Tensor, width: int) -> Tensor:
    """x is [B, T, H·width]. `input_scale` holds g and L."""
    floor, slope = _coefficients(input_scale, width)
    heads = x.unflatten(-1, (-1, width))
    heads = widened(heads) * _shrinkage(heads.detach().abs().amax(-1, keepdim=True), slope)
    scale = _scale(heads.square().sum(-1, keepdim=True), floor, slope)
    return (heads * scale).to(x.dtype).flatten(-2)


class Scaled:
    """The same function and its gradient in fewer passes over x, without autograd."""

    def __init__(self, x: Tensor, input_scale: Tensor, width: int) -> None:
        floor, self._slope = _coefficients(input_scale, width)
        heads = x.unflatten(-1, (-1, width))
        largest = torch.linalg.vector_norm(heads, torch.inf, dim=-1, keepdim=True)
        shrinkage = _shrinkage(largest, self._slope).to(x.dtype)
        self._y = heads * shrinkage
        norm = torch.linalg.vector_norm(self._y, dim=-1, keepdim=True, dtype=floor.dtype)
        scale = _scale(norm.square_(), floor, self._slope).to(x.dtype)
        self._y *= scale
        self.y, self._scale = self._y.flatten(-2).contiguous(), scale * shrinkage

    def backward(self, dy: Tensor, dx: Tensor) -> None:
        dy = dy.to(dx.dtype).view(self._y.shape)
        along_y = (dy * self._y).sum(-1, keepdim=True, dtype=self._slope.dtype)
        along_y = (self._slope * along_y.where(self._slope > 0, 0)).to(dx.dtype)
        across = torch.addcmul(dy, self._y, along_y, value=-1)
        torch.mul(across, self._scale, out=dx.view(across.shape))


def _coefficients(input_scale: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """`floor` and `slope`, for y = x / √(floor + slope · Σx²)."""
    floor, inverse_square_limit = input_scale.pow(-2).unbind()
    return floor, (inverse_square_limit / width).masked_fill(input_scale[1] == 0, 0)


def _shrinkage(largest: Tensor, slope: Tensor) -> Tensor:
    """The factor that brings a head with this largest element down to `_LARGEST`, or 1."""
    return (_LARGEST / widened(largest)).clamp(max=1).where(slope > 0, 1)


def _scale(sum_of_squares: Tensor, floor: Tensor, slope: Tensor) -> Tensor:
    # With no limit the sum may have overflowed, and 0 · inf would be NaN.
    return (floor + slope * sum_of_squares.where(slope > 0, 0)).rsqrt()
