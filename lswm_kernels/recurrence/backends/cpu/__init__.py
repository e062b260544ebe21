"""The vectorised C++ kernels in csrc/cpu. The op widens 16-bit tensors for them."""

import math

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import SAVED_FIELDS, Gradients
from lswm_kernels.recurrence.backends.cpu.library import BACKWARD, FORWARD, call, pointer, sequence
from lswm_kernels.recurrence.backends.cpu.plan import rows_that_hide_weight_loads
from lswm_kernels.runtime import cpu


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    if device.type != "cpu":
        return f"it needs tensors on the CPU, got {device}"
    if dtype not in (torch.float32, torch.float64):
        return f"it computes in float32 or float64, got {dtype}"
    return cpu.unavailable()


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    # Above width 128 the threads share each step, and so the loading of its weights.
    tasks = max(torch.get_num_threads() // heads, 1) if width <= 128 else 1
    return tasks * rows_that_hide_weight_loads(width)


def saved_fields(saved: Tensor) -> Tensor:
    return saved.unflatten(-1, (len(SAVED_FIELDS), -1))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    y: Tensor | None,
    saved: Tensor | None,
) -> Tensor:
    final = torch.empty_like(state)
    fields = (bias.data_ptr(), *sequence(x), *sequence(y), final.data_ptr())
    call("lswm_forward", FORWARD, x.shape, weight, state, control, saved, *fields)
    return final


def backward(
    saved: Tensor,
    weight: Tensor,
    state: Tensor,
    control: Tensor | None,
    dy: Tensor | None,
    dstate: Tensor,
    dx: Tensor | None,
    *,
    grad_clip: float | None,
    parameter_gradients: bool,
) -> Gradients:
    result = Gradients(
        state=torch.empty_like(state),
        weight=torch.empty_like(weight) if parameter_gradients else None,
        bias=weight.new_empty(weight.shape[:-1]) if parameter_gradients else None,
    )
    limit = math.inf if grad_clip is None else grad_clip
    fields = (dstate.data_ptr(), *sequence(dy), *sequence(dx), *map(pointer, result), limit)
    call("lswm_backward", BACKWARD, saved.shape, weight, state, control, saved, *fields)
    return result
