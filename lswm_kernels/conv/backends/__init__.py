"""The convolution's backends. `contract` says what each provides."""

import torch

from lswm_kernels.conv.backends import cpu, torch_fft
from lswm_kernels.conv.backends.contract import Backend
from lswm_kernels.conv.backends.cuda import backend as cuda
from lswm_kernels.dispatch import REFERENCE, choose_backend

BACKENDS: dict[str, Backend] = {"cuda": cuda, "cpu": cpu, "torch": torch_fft}  # fastest first
CHOICES = (None, REFERENCE, *BACKENDS)  # what a `backend` argument may be
_NAMES = tuple(BACKENDS)


def choose(requested: str | None, device: torch.device, dtype: torch.dtype, length: int) -> str:
    """The name of the backend that runs a call. `torch` takes whatever the others cannot."""
    return choose_backend(
        "fft_conv",
        requested,
        _NAMES,
        _NAMES,
        lambda name: BACKENDS[name].unsupported(device, dtype, length),
    )
