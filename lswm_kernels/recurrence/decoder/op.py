"""The op for one step of a stack of cells. It changes the state in place."""

import torch
from torch import Tensor

from lswm_kernels._core.decoder_kernels import check_operands, kernels_for, on_gpu
from lswm_kernels._core.ops import define
from lswm_kernels.recurrence.decoder import contract, cuda
from lswm_kernels.recurrence.decoder.contract import Stack, StackStep
from lswm_kernels.runtime import cpu
from lswm_kernels.runtime.structs import pack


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
    stack, kernels = Stack(state, weight, panels, bias, factors), kernels_for(backend, x)
    if kernels == "cpu":
        arguments = StackStep.of(x, stack, active)
        cpu.call("lswm_step", pack(arguments), threaded=True)
        return arguments.y
    if kernels == "cuda":
        return on_gpu(cuda.step, contract.step, backend, x, stack, active)
    return contract.step(x, stack, active, backend)


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


step = define("lswm_step", _step, _fake, mutates=["state"])
