"""The recurrence as a scan over the reference's step, which ONNX runs at any length."""

import torch
from torch import Tensor

from lswm_kernels._core.compat import scan
from lswm_kernels.recurrence.reference import controlled_step


def recurrence(
    x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, control: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `reference.recurrence`, but with a stacked state, and no gradients."""
    sequences = [x.detach()] if control is None else [x.detach(), control]
    # A scan takes no two inputs that share memory.
    parameters = [each.detach().clone() for each in (*weight.unbind(1), *bias.unbind(1))]

    def step(state: Tensor, x_t: Tensor, *rest: Tensor) -> list[Tensor]:
        control_t, weights, biases = None if control is None else rest[0], rest[-12:-6], rest[-6:]
        y, after = controlled_step(x_t, control_t, state.unbind(1), weights, biases)
        return [torch.stack(after, 1), y.clone()]

    initial = state.detach().clone(memory_format=torch.contiguous_format)
    final, y = scan(step, initial, [each.transpose(0, 1) for each in sequences], parameters)
    return y.transpose(0, 1), final
