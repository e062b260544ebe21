"""The convolution's backends. `contract` says what each provides."""

import torch

from lswm_kernels._core import dispatch
from lswm_kernels.conv.backends import cpu, cuda, gpu, torch_fft
from lswm_kernels.conv.backends.contract import Backend, Sweeps

BACKENDS: dict[str, Backend] = {"cuda": cuda, "cpu": cpu, dispatch.TORCH: torch_fft}
_REGISTRY = dispatch.Registry("fft_conv", BACKENDS, on_gpu=("cuda",))
CHOICES, choose = _REGISTRY.choices, _REGISTRY.choose


def select(requested: str | None, device: torch.device, dtype: torch.dtype, length: int) -> Sweeps:
    names = _REGISTRY.usable(requested, device, dtype, length)
    return gpu.OnGpu(names) if names[0] == "cuda" else BACKENDS[names[0]]
