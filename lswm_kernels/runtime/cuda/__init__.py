"""Compiles the sources in csrc/cuda at first use, and launches them on torch's current stream."""

import functools

import torch

from lswm_kernels.runtime import devices
from lswm_kernels.runtime.cuda import compiler, driver
from lswm_kernels.runtime.cuda.kernel import ELEMENTS, Argument, CudaError, Kernel

__all__ = [
    "ELEMENTS",
    "CudaError",
    "Kernel",
    "compiler",
    "launch",
    "resident_clusters",
    "unavailable",
]


def unavailable(device: torch.device) -> str | None:
    """Why CUDA kernels cannot run on this device, and how to mend that; None if they can."""
    limits = devices.gpu_limits(device)
    if limits is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    if isinstance(limits.arch, str):
        return f"it needs an NVIDIA GPU, and {device} is an AMD {limits.arch}"
    if limits.arch < 80:
        return f"it needs sm_80 (Ampere) or later, and {device} is sm_{limits.arch}"
    missing = driver.missing_software()
    return devices.MissingSoftware(missing) if missing else None


def launch(kernel: Kernel, device: torch.device, blocks: int, *arguments: Argument) -> None:
    """Enqueues a one-dimensional grid. `device` is a tensor's, and need not be the current one."""
    driver.launch(kernel, device, blocks, arguments)


def resident_clusters(blocks: int, device: torch.device) -> int:
    """How many clusters of this size run at once, with an SM for each block; 0 if none can."""
    return driver.resident_clusters(_filling(blocks, devices.limits_of(device)), device)


@functools.cache
def _filling(blocks: int, limits: devices.GpuLimits) -> Kernel:
    """A kernel that compiles at once, and whose block takes all of an SM's shared memory."""
    return Kernel("cuda/empty.cu", "empty", (), 256, limits.shared_memory, cluster=blocks)
