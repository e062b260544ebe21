"""What a GPU offers a launch plan. Plans see only this, so they can be tested anywhere."""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lswm_kernels._core.compat import extension_path, sm_carveout
from lswm_kernels.runtime import switches

_NCCL_BLOCKS = 32  # each takes an SM; NCCL_MAX_CTAS overrides this
_CUDA_COOPERATIVE_LAUNCH, _HIP_COOPERATIVE_LAUNCH = 95, 10  # numbers of device attributes


@dataclass(frozen=True)
class GpuLimits:
    arch: int | str  # 90 for sm_90; a name such as "gfx942" on AMD
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may ask for
    l2_cache: int  # bytes
    cooperative: bool = True  # whether a launch can promise to run all of its blocks at once
    identity: str = ""  # the model and its driver, under which verdicts and timings are stored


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
    cooperative, driver = _ask_driver(device.index or 0)
    sizes = gpu.multi_processor_count, shared_memory, gpu.L2_cache_size
    return GpuLimits(arch, *sizes, cooperative, f"{gpu.name}, driver {driver}")


def _ask_driver(index: int) -> tuple[bool, str]:
    """What torch does not report: whether the device has cooperative launches, and the driver."""
    cooperative, version = ctypes.c_int(1), ctypes.c_int(0)  # if a question fails
    if torch.version.hip:
        hip, module = ctypes.CDLL(extension_path()), "amdgpu"
        hip.hipDeviceGetAttribute(ctypes.byref(cooperative), _HIP_COOPERATIVE_LAUNCH, index)
        hip.hipDriverGetVersion(ctypes.byref(version))
    else:
        cuda, module = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"), "nvidia"
        cuda.cuDeviceGetAttribute(ctypes.byref(cooperative), _CUDA_COOPERATIVE_LAUNCH, index)
        cuda.cuDriverGetVersion(ctypes.byref(version))
    # That version is the API's, which many releases of the kernel's module share.
    releases = [file.read_text().strip() for file in Path("/sys/module", module).glob("version")]
    return bool(cooperative.value), " ".join([*releases, f"(API {version.value})"])


def limits_of(device: torch.device) -> GpuLimits:
    """For a device that is known to be a GPU."""
    limits = gpu_limits(device)
    if limits is None:
        raise ValueError(f"{device} is not a GPU")
    return limits


def share_of(device: torch.device, fits: Callable[[GpuLimits], object]) -> GpuLimits:
    """The part of a GPU that a kernel may plan for, if it keeps its SMs for a whole sequence.

    SMs that the user has set aside are always left out. Otherwise, among several processes, those
    that NCCL needs are left out, provided that the kernel `fits` the rest.
    """
    whole, cooperative = limits_of(device), switches.cooperative_launches()
    asked = [n for n in (switches.spare_multiprocessors(), sm_carveout()) if n is not None]
    if not asked and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        blocks = os.environ.get("NCCL_MAX_CTAS", "")
        spare = int(blocks) if blocks.isdecimal() else min(_NCCL_BLOCKS, whole.multiprocessors // 4)
        if fits(beside_nccl := _reduced(whole, spare, cooperative)):
            return beside_nccl
    return _reduced(whole, max([0, *asked]), cooperative)


@functools.cache
def _reduced(limits: GpuLimits, spare: int, cooperative: bool) -> GpuLimits:
    left = max(1, limits.multiprocessors - spare)
    return replace(limits, multiprocessors=left, cooperative=cooperative and limits.cooperative)


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph, where no host may wait."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Waits for the current stream only: another may hold a collective that waits for our work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The mean time of a call, until the device has finished it."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats
