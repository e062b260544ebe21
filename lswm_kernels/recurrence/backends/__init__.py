"""The fused backends, by name. Each is a module that follows `contract.Backend`."""

import functools
import importlib
from typing import cast

import torch

from lswm_kernels import dispatch
from lswm_kernels.recurrence.backends.contract import Backend

NAMES = ("cuda", "triton", "cpu")
FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
# These take a call's `input_scale` and `output_gain`. For the others, each is a separate pass.
APPLY_SCALES = ("cpu",)


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}.backend"))


@torch.compiler.assume_constant_result
def choose(requested: str | None, device: torch.device, dtype: torch.dtype, width: int) -> str:
    """The name of the backend that runs heads of this width."""
    kind = device.type
    if kind == "meta":  # only shapes are computed, and those by the op's fake
        return requested or NAMES[0]
    return dispatch.choose_backend(
        "lswm",
        requested,
        NAMES,
        FASTEST_FIRST.get(kind, ()),
        lambda name: load(name).unsupported(device, dtype, width),
    )


@torch.compiler.assume_constant_result
def operand_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return load(name).operand_dtype(dtype)
