"""A call's input scale and output gain as separate passes, for backends that do not apply them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.tensors import without_autocast
from lswm_kernels.recurrence.backends.contract import Backend, Backward, Forward, Gradients
from lswm_kernels.recurrence.reference import Control, scale_coefficients, scale_for, shrinkage_for


class WithScales(NamedTuple):
    """A `Backend` around one that ignores `input_scale` and `output_gain`."""

    plain: Backend
    operands: torch.dtype

    def forward(self, call: Forward) -> Tensor:
        x = call.x
        if call.input_scale is not None:
            with without_autocast(x):
                x = Scaled(x, call.input_scale, call.sizes.width).y.to(self.operands)
        state = self.plain.forward(call._replace(x=x, input_scale=None, output_gain=None))
        if call.y is not None and call.output_gain is not None:
            call.y.mul_(call.output_gain)
        return state

    def backward(self, call: Backward) -> Gradients:
        dy, dx = call.dy, call.dx
        if dy is not None and call.output_gain is not None:
            dy = dy * call.output_gain
        if dx is not None and call.input_scale is not None:
            dx = call.saved.new_empty(dx.shape)
        plain = call._replace(dy=dy, dx=dx, x=None, input_scale=None, output_gain=None)
        gradients = self.plain.backward(plain)
        if dx is not None and call.input_scale is not None:
            assert call.x is not None and call.dx is not None
            with without_autocast(dx):
                Scaled(call.x, call.input_scale, call.sizes.width).backward(dx, call.dx)
            if call.control is not None:  # x may be NaN there
                call.dx.masked_fill_((call.control == Control.HOLD.value)[..., None], 0)
        return gradients

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        return self.plain.concurrent_rows(device, dtype, heads, width)

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        return self.plain.saved_state(saved, heads, width)


class Scaled:
    """`reference.scaled_input` and its gradient in fewer passes over x, without autograd."""

    def __init__(self, x: Tensor, input_scale: Tensor, width: int) -> None:
        floor, self._slope = scale_coefficients(input_scale, width)
        heads = x.unflatten(-1, (-1, width))
        largest = torch.linalg.vector_norm(heads, torch.inf, dim=-1, keepdim=True)
        shrinkage = shrinkage_for(largest, self._slope).to(x.dtype)
        self._y = heads * shrinkage
        norm = torch.linalg.vector_norm(self._y, dim=-1, keepdim=True, dtype=floor.dtype)
        scale = scale_for(norm.square_(), floor, self._slope).to(x.dtype)
        self._y *= scale
        self.y, self._scale = self._y.flatten(-2).contiguous(), scale * shrinkage

    def backward(self, dy: Tensor, dx: Tensor) -> None:
        dy = dy.to(dx.dtype).view(self._y.shape)
        along_y = (dy * self._y).sum(-1, keepdim=True, dtype=self._slope.dtype)
        along_y = (self._slope * along_y.where(self._slope > 0, 0)).to(dx.dtype)
        across = torch.addcmul(dy, self._y, along_y, value=-1)
        torch.mul(across, self._scale, out=dx.view(across.shape))
