"""What a fused backend of the recurrence provides. `recurrence.call` gives the shapes."""

from typing import Protocol

import torch
from torch import Tensor

from lswm_kernels.recurrence.call import Backward, Forward, Gradients


class Sweeps(Protocol):
    """The two sweeps of a backend, or of a schedule that is built on one.

    A sweep writes every element of each output that it is given, changes no input, gives the same
    bits every time, and does not depend on autocast. A backend's sweep never waits for a GPU.
    """

    def forward(self, call: Forward) -> Tensor:
        """Returns the state after the last step."""

    def backward(self, call: Backward) -> Gradients:
        """Returns the gradients of the state before the first step, and of the parameters."""


class Backend(Sweeps, Protocol):
    """Each backend is a module with these functions."""

    def unsupported(self, device: torch.device, dtype: torch.dtype, width: int) -> str | None:
        """Why heads of this width cannot run here, and how to mend that; None if they can."""

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the kernels take input of `dtype`: the same one, or the state's."""

    def saved_size(self, dtype: torch.dtype, heads: int, width: int) -> int:
        """How many values a row saves at each step. Tracing calls this, so it asks no device."""

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        """[..., S] -> [..., 4, D]: c, q, k and v after the steps that saved these values."""

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        """How many rows fill the device: beyond this, time grows in proportion to the rows."""


def empty_saved(backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
    """Room for what `backend` saves over the steps of x."""
    (rows, steps, features), width = x.shape, weight.shape[-1]
    dtype = backend.operand_dtype(x.dtype)
    size = backend.saved_size(dtype, features // width if width else 1, width)
    return x.new_empty((rows, steps, size), dtype=dtype)
