"""Which kernels run a decoder's step, and what happens if they fail their self-test."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.runtime import cpu, cuda, devices, self_test

# ElementKind in csrc/common/decoder.h
ELEMENT_KINDS = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}


def kernels_for(backend: str | None, x: Tensor) -> str | None:
    """Either "cpu" or "cuda". None leaves the step to the form that any backend can run."""
    if backend in (None, "cuda") and devices.gpu_limits(device := x.device):
        return "cuda" if x.dtype in cuda.ELEMENTS and not cuda.unavailable(device) else None
    return "cpu" if backend in (None, "cpu") and x.is_cpu and not cpu.unavailable() else None


def on_gpu(
    kernels: Callable[..., Tensor], plain: Callable[..., Tensor], backend: str | None, *step: Any
) -> Tensor:
    """`kernels(*step)`. If they are unsound they have changed nothing, and `plain` takes over."""
    try:
        return kernels(*step)
    except self_test.Failure as failure:
        if backend is not None:
            raise RuntimeError(f'a decoder cannot use backend="{backend}": {failure}') from None
        warnings.warn(f"a decoder is taking slower steps, because {failure}", stacklevel=2)
    return plain(*step, backend)


def check_operands(x: Tensor, state: Tensor, weights: Tensor | None = None) -> None:
    """An exported step has lost the decoder's own checks, and a kernel trusts what it is given."""
    dtype = x.dtype
    if (
        state.dtype != (dtype if dtype == torch.float64 else torch.float32)
        or (weights is not None and weights.dtype != dtype)
        or state.device != x.device
        or not state.is_contiguous()
    ):
        raise TypeError(
            f"this decoder was not made for {dtype} on {x.device}, or its state has been replaced; "
            "make it from a layer with that dtype and device"
        )
