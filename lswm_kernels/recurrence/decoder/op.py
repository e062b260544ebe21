"""The op for one step of a stack of cells. It changes the state in place."""

import torch
from torch import Tensor

from lswm_kernels._core.decoder import without_paused
from lswm_kernels._core.ops import define
from lswm_kernels.recurrence.decoder.contract import Stack, sweep
from lswm_kernels.recurrence.reference import control_of


def _step(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    panels: Tensor,
    bias: Tensor,
    factors: Tensor,
    active: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    stack = Stack(state, weight, panels, bias, factors)
    control = None if active is None else control_of(~active[:, None], None)
    y = sweep(without_paused(x, active)[:, None], stack, control, backend)
    return y[:, 0].contiguous()


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


step = define("lswm_step", _step, _fake, mutates=["state"])
