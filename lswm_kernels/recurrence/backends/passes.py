"""A call's scales and its reversal as separate passes, for backends that do not apply them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.tensors import without_autocast
from lswm_kernels.recurrence.backends.contract import Backend, Backward, Forward, Gradients
from lswm_kernels.recurrence.reference import (
    Control,
    half_in_reverse,
    in_reverse,
    scale_coefficients,
    scale_for,
    shrinkage_for,
)

_NONE: dict[str, Any] = {
    "input_scale": None,
    "output_gain": None,
    "reversed_heads": 0,
    "lengths": None,
}


class WithPasses(NamedTuple):
    """A `Backend` around one that ignores the scales and the reversal."""

    plain: Backend
    operands: torch.dtype

    def forward(self, call: Forward) -> Tensor:
        return forward(self.plain.forward, with_operand(call, self.operands))

    def backward(self, call: Backward) -> Gradients:
        return backward(self.plain.backward, call)

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        return self.plain.concurrent_rows(device, dtype, heads, width)

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        return self.plain.saved_state(saved, heads, width)


def with_operand(call: Forward, operands: torch.dtype) -> Forward:
    """A call with no outputs tells its dtype by x, so a wider x is scaled and rounded first."""
    if call.operand.dtype == operands:
        return call
    return call._replace(x=_scaled(call, operands), input_scale=None)


def forward(sweep: Callable[[Forward], Tensor], call: Forward) -> Tensor:
    y = torch.empty_like(call.y) if call.y is not None and call.reversed_heads else call.y
    state = sweep(call._replace(x=prepared_input(call), y=y, **_NONE))
    if y is not None and call.y is not None:
        if call.output_gain is not None:
            torch.mul(_reordered(call, y), call.output_gain, out=call.y)
        elif y is not call.y:
            call.y.copy_(_reordered(call, y))
    return state


def backward(sweep: Callable[[Backward], Gradients], call: Backward) -> Gradients:
    dy, dx = None if call.dy is None else _reordered(call, call.dy), call.dx
    if dy is not None and call.output_gain is not None:
        dy = dy * call.output_gain
    if dx is not None and (call.input_scale is not None or call.reversed_heads):
        dx = call.saved.new_empty(dx.shape)
    gradients = sweep(call._replace(dy=dy, dx=dx, x=None, **_NONE))
    if dx is not None and dx is not call.dx:
        finish_gradient(call, dx)
    return gradients


def prepared_input(call: Forward) -> Tensor:
    """x as a plain sweep takes it."""
    return _reordered(call, _scaled(call, call.operand.dtype))


def finish_gradient(call: Backward, swept: Tensor) -> None:
    """Fills `call.dx` from the gradient of the prepared input."""
    assert call.dx is not None
    dx = torch.empty_like(call.dx) if call.reversed_heads else call.dx
    if call.input_scale is None:
        dx = swept
    else:
        assert call.x is not None
        with without_autocast(dx):
            Scaled(_reordered(call, call.x), call.input_scale, call.sizes.width).backward(swept, dx)
        if call.control is not None:  # x may be NaN there
            dx.masked_fill_((call.control == Control.HOLD.value)[..., None], 0)
    if dx is not call.dx:
        call.dx.copy_(_reordered(call, dx))


def _scaled(call: Forward, operands: torch.dtype) -> Tensor:
    if call.input_scale is None:
        return call.x
    with without_autocast(call.x):
        return Scaled(call.x, call.input_scale, call.sizes.width).y.to(operands)


def _reordered(call: Forward | Backward, sequence: Tensor) -> Tensor:
    """From the order of time into that of the heads' steps, or back."""
    if call.reversed_heads == 0:
        return sequence
    if call.reversed_heads == call.sizes.heads:
        return in_reverse(sequence, call.lengths).contiguous()
    return half_in_reverse(sequence, call.lengths, call.state.shape[2]).contiguous()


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
