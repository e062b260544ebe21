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
    """What the ops and the schedules ask of a backend.

    Each of `BACKENDS` is a module with these functions, and with `unsupported(device, dtype,
    width)`, which says why such heads cannot run there and how to mend that, or gives None.
    """

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        """[..., S] -> [..., 4, D]: c, q, k and v after the steps that saved these values."""

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        """How many rows fill the device: beyond this, time grows in proportion to the rows."""
