"""One layer of `LSWM` in one direction: its parameters, and what happens to its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels.recurrence.functional import check_parameters
from lswm_kernels.recurrence.init import initialise
from lswm_kernels.tensors import assign
from lswm_kernels.validation import check_layer_input

# (x, weight, bias) -> (y, final state)
Recurrence = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Cell(nn.Module):
    """`weight` and `bias` are as `lswm` takes them."""

    def __init__(
        self, input_size: int, hidden_size: int, heads: int, init: str, **factory: Any
    ) -> None:
        super().__init__()
        self.init = init
        # The cell adds its input to its state, so the two need one width.
        same_width = input_size == hidden_size
        self.projection = None if same_width else nn.Linear(input_size, hidden_size, **factory)
        width = hidden_size // heads
        shape = (6, width) if heads == 1 else (heads, 6, width)
        self.weight = nn.Parameter(torch.empty(*shape, width, **factory))
        self.bias = nn.Parameter(torch.empty(shape, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws whole tensors, since FSDP2's sharded ones cannot be filled a slice at a time."""
        parameters = (self.weight, self.bias)
        drawn = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in parameters]
        initialise(self.init, *drawn)
        for parameter, values in zip(parameters, drawn, strict=True):
            assign(parameter, values)

    def forward(self, x: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """Runs `recurrence` on x [B, T, input_size] and this cell's parameters.

        The parameters are read only here, because pruning, offloading and sharding make them ready
        just for this call.
        """
        weight, bias = self.weight, self.bias
        check_layer_input("x", x, x.shape, weight)
        if self.projection is not None:
            x = self.projection(x)
        check_parameters(weight, bias, x)
        return recurrence(x, weight, bias)
