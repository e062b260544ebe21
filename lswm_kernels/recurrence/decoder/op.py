"""The op for one step of a stack of cells. It changes the state in place."""

import struct

import torch
from torch import Tensor

from lswm_kernels._core.decoder_kernels import ELEMENT_KINDS, check_operands, kernels_for, on_gpu
from lswm_kernels._core.ops import define
from lswm_kernels.recurrence.decoder import contract, cuda
from lswm_kernels.recurrence.decoder.contract import Stack, StackStep
from lswm_kernels.runtime import cpu

_STACK_STEP = struct.Struct(f"{len(StackStep._fields)}q")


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
    check_operands(x, state, panels)
    x, active = x.contiguous(), active if active is None else active.contiguous()
    if (kernels := kernels_for(backend, x)) == "cpu":
        # Spelled out: on one row of width 128, `StackStep` and `pack` would add a sixth to a step.
        layers, heads, _, width = bias.shape
        y = torch.empty_like(x)
        arguments = _STACK_STEP.pack(
            ELEMENT_KINDS[x.dtype],
            x.shape[0],
            layers,
            heads,
            width,
            x.data_ptr(),
            0 if active is None else active.data_ptr(),
            y.data_ptr(),
            state.data_ptr(),
            panels.data_ptr(),
            bias.data_ptr(),
            factors.data_ptr(),
        )
        cpu.call("lswm_step", arguments, threaded=True)
        return y
    stack = Stack(state, weight, panels, bias, factors)
    if kernels == "cuda":
        return on_gpu(cuda.step, contract.step, backend, x, stack, active)
    return contract.step(x, stack, active, backend)


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


step = define("lswm_step", _step, _fake, mutates=["state"])
