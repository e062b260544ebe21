"""The recurrence's backends. `contract` says what each provides."""

from typing import Any

import torch

from lswm_kernels._core import dispatch
from lswm_kernels.recurrence.backends import cpu, gpu, torch_loop
from lswm_kernels.recurrence.backends.contract import Backend
from lswm_kernels.recurrence.backends.passes import WithPasses
from lswm_kernels.recurrence.state import state_dtype
from lswm_kernels.runtime import devices

BACKENDS: dict[str, Any] = {**gpu.KERNELS, "cpu": cpu, dispatch.TORCH: torch_loop}
_REGISTRY = dispatch.Registry("lswm", BACKENDS, on_gpu=tuple(gpu.KERNELS), torch_is_slow=True)
CHOICES, choose = _REGISTRY.choices, _REGISTRY.choose


def select(requested: str | None, device: torch.device, dtype: torch.dtype, width: int) -> Backend:
    """`dtype` is the operands'."""
    names = _REGISTRY.usable(requested, device, dtype, width)
    if names[0] == "cpu":
        return cpu
    return gpu.OnGpu(names, dtype) if names[0] in gpu.KERNELS else WithPasses(torch_loop, dtype)


def operand_dtype(requested: str | None, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a call of `dtype` multiplies. A CPU is no faster in 16 bits."""
    on_cpu = device.type == "cpu" and (requested == "cpu" or devices.gpu_limits(device) is None)
    return state_dtype(dtype) if on_cpu else dtype
