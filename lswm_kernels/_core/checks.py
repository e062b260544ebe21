"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from lswm_kernels._core.tensors import AUTOCAST_DTYPES, autocast_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a name such as "B" stands for any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if (sizes := value.shape) != shape and not _fits(sizes, shape):
        expected = ", ".join([f"{size}" for size in shape])
        raise ValueError(f"{name} must have shape [{expected}], got {list(value.shape)}")
    if value.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys([f"{dtype}" for dtype in dtypes]))
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, expected in zip(sizes, shape):  # noqa: B905 - `strict` slows every call
        if not isinstance(expected, str) and size != expected:
            return False
    return True


def check_layer_input(name: str, x: Tensor, shape: Sequence[int | str], parameter: Tensor) -> None:
    """A layer's input has its parameters' device and, except under autocast, their dtype.

    An offloaded parameter waits on the meta device until its own module is called.
    """
    mixed = autocast_dtype(x if parameter.is_meta and isinstance(x, Tensor) else parameter)
    check_tensor(name, x, shape, AUTOCAST_DTYPES if mixed else (parameter.dtype,))
    if x.device != parameter.device and not parameter.is_meta:
        raise ValueError(
            f"{name} must be on the layer's device, {parameter.device}, got {x.device}"
        )


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")


def check_positive(name: str, value: object) -> None:
    """For an option that None turns off."""
    if value is not None and not (isinstance(value, (int, float)) and value > 0):
        raise ValueError(f"{name} must be a positive number or None, got {value!r}")


def check_probability(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
