"""Turns calls into launches of the Triton kernels.

Only `launch` and `kernels` need Triton, and they are imported by the first sweep.
"""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.saved import saved_size, saved_state  # noqa: F401
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.backends.triton import plan
from lswm_kernels.recurrence.call import Backward, Forward, Gradients
from lswm_kernels.runtime import devices

_AMD_WITH_TF32 = "gfx942"
_AMD_TOO_OLD = ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c")  # the Vega family


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    limits = devices.gpu_limits(device)
    if limits is None:
        return f"it needs tensors on an NVIDIA or AMD GPU, and these are on {device}"
    if missing := _missing_software():
        return missing
    if isinstance(limits.arch, int) and limits.arch < 80:
        return f"Triton needs an NVIDIA GPU of sm_80 or later, and this one is sm_{limits.arch}"
    if limits.arch in _AMD_TOO_OLD:
        return f"Triton needs an AMD GPU of the CDNA or RDNA families, and this is {limits.arch}"
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it takes float32, bfloat16 or float16, not {dtype}"
    if not plan.shortlist(*_target(device, dtype), 1, width):
        return f"a head of width {width} is more than this GPU can hold; use more heads"
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    return plan.concurrent_rows(*_target(device, dtype), heads, width)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(call: Forward) -> Tensor:
    from lswm_kernels.recurrence.backends.triton.kernels.forward import lswm_forward
    from lswm_kernels.recurrence.backends.triton.launch import sweep

    _, _, heads, width = call.sizes
    last_state = torch.empty_like(call.state)
    sweep(
        lswm_forward,
        *_target(call.x.device, call.x.dtype),
        call.weight.view(heads, 6, width, width),
        {"x": call.x, "y": call.y},
        saved=call.saved,
        control=call.control,
        bias=call.bias,
        first_state=call.state,
        last_state=last_state,
    )
    return last_state


def backward(call: Backward) -> Gradients:
    from lswm_kernels.recurrence.backends.triton.kernels.backward import lswm_backward
    from lswm_kernels.recurrence.backends.triton.launch import sweep

    rows, _, heads, width = call.sizes
    first_dstate = torch.empty_like(call.dstate)
    tape_width = width + -width % 8  # so that the kernel and the GEMMs can move whole vectors
    tape = Tape(call.saved, heads, tape_width) if call.parameter_gradients else None
    sweep(
        lswm_backward,
        *_target(call.saved.device, call.saved.dtype),
        call.weight.view(heads, 6, width, width).mT,
        {"dy": call.dy, "dx": call.dx},
        saved=call.saved,
        control=call.control,
        tape=tape.planes if tape else call.saved.new_empty(0),
        tape_length=tape.planes.shape[2] if tape else 0,
        first_state=call.state,
        first_stack=call.saved.new_empty(rows, call.saved.shape[2]),
        last_dstate=call.dstate,
        first_dstate=first_dstate,
        grad_clip=call.clip_limit,
    )
    return Gradients(first_dstate, *(tape.gradients(call) if tape else ()))


@functools.cache
def _missing_software() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it comes with the CUDA and ROCm builds of torch for Linux"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launcher with a C compiler; install gcc or clang, or set CC"
    headers = [sysconfig.get_path("include", "posix_prefix"), *os.getenv("CPATH", "").split(":")]
    if not any(Path(folder, "Python.h").exists() for folder in headers):
        return "Triton builds its launcher against Python.h; install python3-dev, or set CPATH"
    return None


def _target(device: torch.device, dtype: torch.dtype) -> tuple[devices.GpuLimits, plan.Arithmetic]:
    limits = devices.limits_of(device)
    if dtype != torch.float32:
        return limits, "16-bit"
    has_tf32 = isinstance(limits.arch, int) or limits.arch == _AMD_WITH_TF32
    wants_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return limits, "tf32" if has_tf32 and wants_tf32 else "fp32"
