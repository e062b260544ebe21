"""Tensor chores that both operators have: layouts, dtypes, autocast and the measure of error."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
_NEVER_SHARDED = {Tensor, torch.nn.Parameter, type(None), bool}


def unit_stride(tensor: MaybeTensor) -> MaybeTensor:
    """With a last stride of 1, as kernels need. What was expanded stays so, at no cost."""
    if tensor is None or (strides := tensor.stride())[-1] == 1:
        return tensor
    if 0 not in strides[:-1] or tensor.numel() < 2**12:  # a small copy is quicker than the views
        return tensor.clone(memory_format=torch.contiguous_format)
    distinct = tensor[tuple([slice(1 if stride == 0 else None) for stride in strides[:-1]])]
    return distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """`tensor.to(dtype)`, but quicker where there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is just its memory: not traced, transformed, sharded, meta or empty."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:  # a transform's wrapper has no memory
        return False


def any_is_sharded(arguments: Iterable[object]) -> bool:
    """Whether one is a DTensor, which is found out without the slow import of that class."""
    for x in arguments:  # noqa: SIM110 - a generator slows every call
        if type(x) not in _NEVER_SHARDED and hasattr(x, "device_mesh"):
            return True
    return False


def is_split(tensor: Any, axis: int) -> bool:
    """Whether `tensor` is a DTensor that is split along this axis."""
    return type(tensor) is not Tensor and any(
        placement.is_shard(axis) for placement in getattr(tensor, "placements", ())
    )


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that arithmetic uses: fp32, unless it is fp64."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


@torch.no_grad()
def assign(parameter: Any, values: Tensor) -> None:
    """Copies whole `values` into a parameter that FSDP2 may have sharded."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements)
    parameter.copy_(values)


# Under autocast, arguments may mix these freely.
AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks of an operator with input `x`; None if it asks nothing."""
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # which is slow to read
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(kind)


def without_autocast(x: Tensor) -> torch.autocast:
    # Autocast refuses the meta device, even to be turned off.
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖ in float64: 1 for all zeros, infinite for any NaN."""
    if actual.shape != expected.shape:
        raise ValueError(f"cannot compare {tuple(actual.shape)} with {tuple(expected.shape)}")
    expected = expected.detach().double()
    distance = (actual.detach().to(expected) - expected).norm()
    if distance == 0:
        return 0.0
    return (distance / expected.norm()).nan_to_num(math.inf, math.inf).item()
