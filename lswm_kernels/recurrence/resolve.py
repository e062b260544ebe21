"""Decides how a checked call runs: its backend, its dtypes and its schedule.

`lswm` and `LSWM` both come through here, for a whole sequence and for a single step alike.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lswm_kernels.autocast import autocast_dtype
from lswm_kernels.dispatch import REFERENCE
from lswm_kernels.recurrence import backends, ops, reference
from lswm_kernels.recurrence.schedules.recompute import segment_count
from lswm_kernels.recurrence.state import default_state, state_dtype
from lswm_kernels.validation import check_choice, check_positive

_BACKENDS = (None, REFERENCE, *backends.NAMES)


class Options(NamedTuple):
    """What the user asked for. `lswm` documents each."""

    backend: str | None
    parallel: bool | None
    recompute: bool
    grad_clip: float | None

    def checked(self) -> "Options":
        check_choice("backend", self.backend, _BACKENDS)
        check_choice("parallel", self.parallel, (False, True, None))
        check_choice("recompute", self.recompute, (False, True))
        check_positive("grad_clip", self.grad_clip)
        return self


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor | None,
    control: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Returns y and the final state. Shapes are those of `recurrence.call`, with any strides."""
    dtype, precise = autocast_dtype(x) or x.dtype, state_dtype(x.dtype)
    width: Any = weight.shape[-1]
    if torch.compiler.is_compiling() or type(width) is not int:
        width = guard_scalar(int(width))  # a backend is chosen for one width
    backend = backends.choose(options.backend, x.device, dtype, width)
    state = default_state(x) if state is None else _cast(state, precise)
    bias = _cast(bias, precise)
    if backend == REFERENCE:
        y, final = _by_reference(x, weight, bias, state, control, options.grad_clip)
        return _cast(y, dtype), final

    # A backend that takes wider operands gets x as it is, since the op widens it only while in use.
    operand_dtype = backends.operand_dtype(backend, dtype)
    if operand_dtype == dtype:
        x = _cast(x, dtype)
    if weight.dtype != operand_dtype:
        weight = _cast(weight, precise)

    if torch.is_grad_enabled() and any(t.requires_grad for t in (weight, x, bias, state)):
        segments = segment_count(x) if options.recompute else 0
    else:
        segments = 1  # keeps nothing, yet lets a program that is exported like this train
    schedule = (options.parallel, segments, options.grad_clip)
    y, final, _ = ops.recurrence(x, weight, bias, state, control, backend, *schedule)
    return _cast(y, dtype), final


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Several times quicker than `to` where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _by_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    grad_clip: float | None,
) -> tuple[Tensor, Tensor]:
    if weight.dim() == 3:
        weight, bias = weight[None], bias[None]
    cast = autocast_dtype(x)
    with torch.autocast(x.device.type, enabled=False) if cast else contextlib.nullcontext():
        inputs = (x.to(state.dtype), weight.to(state.dtype), bias, state.unbind(1), control)
        y, final = reference.recurrence(*inputs, grad_clip)
        return y, torch.stack(final, 1)
