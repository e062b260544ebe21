"""Tensor chores that both operators have."""

from typing import Any, TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def unit_stride(tensor: MaybeTensor) -> MaybeTensor:
    """With a last stride of 1, as kernels need. What was expanded stays so, at no cost."""
    if tensor is None or tensor.stride(-1) == 1:
        return tensor
    distinct = tensor[tuple(slice(1 if s == 0 else None) for s in tensor.stride()[:-1])]
    return distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """`tensor.to(dtype)`, but quicker where there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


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
