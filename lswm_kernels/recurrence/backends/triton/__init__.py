"""Turns calls into launches of the Triton kernels.

Only `launch` and `kernels` need Triton, and they are imported by the first sweep.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends import trial
from lswm_kernels.recurrence.backends.contract import Backward, Forward, Gradients, Sizes
from lswm_kernels.recurrence.backends.triton import plan
from lswm_kernels.runtime import devices, self_test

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
    limits, arithmetic = _target(device, dtype, width)
    if not plan.shortlist(limits, arithmetic, 1, width):
        holder = f"{limits.multiprocessors} multiprocessors"
        if not limits.cooperative:
            holder = "one multiprocessor, which is all that it gets without cooperative launches,"
        return f"a head of width {width} is more than {holder} can hold; use more heads"
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    return plan.concurrent_rows(*_target(device, dtype, width), heads, width)


def plans(call: Forward | Backward) -> dict[str, plan.Plan]:
    (rows, _, heads, width), like = call.sizes, call.operand
    return plan.ranked_plans(*_target(like.device, like.dtype, width), rows, heads, width)


def forward(call: Forward, chosen: plan.Plan | None = None) -> Tensor:
    return _sweep(call, chosen)


def backward(call: Backward, chosen: plan.Plan | None = None) -> Gradients:
    return _sweep(call, chosen)


def _sweep(call: Forward | Backward, chosen: plan.Plan | None) -> Any:
    """Runs a plan, which by default is the estimate's."""
    import triton

    from lswm_kernels.recurrence.backends.triton import launch

    (rows, _, heads, width), like = call.sizes, call.operand
    limits, arithmetic = _target(like.device, like.dtype, width)
    plain = launch.is_plain(call)
    while True:
        chosen = chosen or plan.plan(limits, arithmetic, rows, heads, width)
        kernel = _Kernel(
            isinstance(call, Backward),
            like.dtype,
            chosen.tiling,
            plain and not chosen.tiling.exchanges,
        )
        try:
            make_trial = functools.partial(_trial, kernel, limits, like.device)
            self_test.require(like.device, kernel, lambda: triton.__version__, make_trial)
            return launch.sweep(call, limits, chosen, kernel.plain)
        except triton.OutOfResources:
            # Another release of Triton may need more shared memory than the plan allows for.
            limits, chosen = replace(limits, shared_memory=chosen.tiling.shared_memory - 1), None
            if not plan.shortlist(limits, arithmetic, heads, width):
                raise
        except (triton.TritonError, subprocess.CalledProcessError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise self_test.Failure(f"Triton could not build a kernel ({cause})") from error


class _Kernel(NamedTuple):
    """All that Triton specialises a sweep on."""

    backward: bool
    dtype: torch.dtype
    tiling: plan.Tiling
    plain: bool


def _trial(kernel: _Kernel, limits: devices.GpuLimits, device: torch.device) -> self_test.Trial:
    """Each head has a full job and a job with a single row, and a team takes several in turn."""

    from lswm_kernels.recurrence.backends.triton import launch

    tiling = kernel.tiling
    # The width is an argument of the kernel. This one fills resident weights, or takes streamed
    # ones once round their pipeline.
    width = tiling.features
    if tiling.split:
        depth = tiling.depth * (1 if tiling.resident else tiling.stages + 1)
        width = min(max(2 * width, depth), limits.multiprocessors * width)
    width, parts = width - (not kernel.plain), tiling.parts(width)
    small = plan.Plan(tiling, parts, teams=min(2, limits.multiprocessors // parts))
    options = not kernel.plain
    form = trial.Form(
        kernel.backward, kernel.dtype, kernel.dtype, options, options, tiling.arithmetic == "tf32"
    )
    sizes = Sizes(tiling.rows + 1, steps=3, heads=1 + (width <= 512), width=width)
    return trial.trial(form, sizes, device, lambda c: launch.sweep(c, limits, small, kernel.plain))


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


def _target(
    device: torch.device, dtype: torch.dtype, width: int
) -> tuple[devices.GpuLimits, plan.Arithmetic]:
    arithmetic: plan.Arithmetic = "16-bit"
    if dtype == torch.float32:
        arch = devices.limits_of(device).arch
        has_tf32 = isinstance(arch, int) or arch == _AMD_WITH_TF32
        wants_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        arithmetic = "tf32" if has_tf32 and wants_tf32 else "fp32"
    limits = devices.share_of(device, lambda limits: plan.shortlist(limits, arithmetic, 1, width))
    return limits, arithmetic
