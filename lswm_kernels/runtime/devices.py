"""What a GPU offers a launch plan. Plans see only this, so they can be tested anywhere."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class GpuLimits:
    arch: int | str  # 90 for sm_90; a name such as "gfx942" on AMD
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may ask for
    l2_cache: int  # bytes


class MissingSoftware(str):
    """A reason why a backend cannot run that the user can mend, and so is told of."""


@functools.cache
def gpu_limits(device: torch.device) -> GpuLimits | None:
    """The limits of a tensor's device, or None if it is not a GPU.

    Call it as `devices.gpu_limits`: the tests replace it.
    """
    if device.type != "cuda":
        return None
    arch: int | str
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_memory = gpu.gcnArchName.split(":")[0], gpu.shared_memory_per_block
    else:
        arch, shared_memory = 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin
    return GpuLimits(arch, gpu.multi_processor_count, shared_memory, gpu.L2_cache_size)


def limits_of(device: torch.device) -> GpuLimits:
    """For a device that is known to be a GPU."""
    limits = gpu_limits(device)
    if limits is None:
        raise ValueError(f"{device} is not a GPU")
    return limits


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph, where no host may wait."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
