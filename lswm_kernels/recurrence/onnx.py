"""The recurrence as a scan over the reference's step, which ONNX runs at any length."""

import torch
from torch import Tensor

from lswm_kernels._torch_compat import scan
from lswm_kernels.recurrence.reference import controlled_step


def recurrence(
    x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, control: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `reference.recurrence`, but with a stacked state, and no gradients."""
    # A scan takes no two inputs that share memory.
    weights = tuple(matrix.detach().clone() for matrix in weight.unbind(1))
    biases = tuple(vector.detach().clone() for vector in bias.unbind(1))

    def step(state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        control = inputs[1] if len(inputs) > 1 else None
        y, after = controlled_step(inputs[0], control, state.unbind(1), weights, biases)
        return torch.stack(after, 1), y.clone()

    sequences = [x.detach()] if control is None else [x.detach(), control]
    initial = state.detach().contiguous()
    final, y = scan(step, initial, [sequence.transpose(0, 1) for sequence in sequences])
    return y.transpose(0, 1), final
