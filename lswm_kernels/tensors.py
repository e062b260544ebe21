"""Tensor chores that both operators have."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from lswm_kernels._torch_compat import exporting_to_onnx
from lswm_kernels.runtime import devices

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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)` for data without gradients, but the host does not wait for a GPU.

    The values are read before this returns. A CUDA graph would replay them for ever, so
    `torch.compile` keeps the copy out of its graphs, and any other capture is an error.
    """
    if tensor.device.type != "cpu" or device.type != "cuda" or exporting_to_onnx():
        return tensor.to(device)
    return _upload(tensor, device=device)


def refuse_capture(device: torch.device, reason: str) -> None:
    """For work that the host takes part in, which a replay would leave out."""
    if not torch.compiler.is_compiling() and devices.is_capturing(device):
        raise RuntimeError(f"this call cannot be captured in a CUDA graph: {reason}")


# `device` is a keyword, because torch moves an exported program by rewriting that keyword.
@torch.library.custom_op("lswm_kernels::upload", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _upload(tensor: Tensor, *, device: torch.device) -> Tensor:
    refuse_capture(
        device,
        "it takes a list or a CPU tensor, such as `lengths`, whose values a replay would not read "
        f"again. Pass a tensor on {device}, and change that tensor in place between replays",
    )
    # The GPU reads this buffer later. It is always a copy, where `pin_memory()` may return the
    # caller's own tensor, and torch reuses it only after the GPU has read it.
    pinned = device.type == "cuda"
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
    return staged.copy_(tensor).to(device, non_blocking=pinned)


_upload.register_fake(lambda tensor, *, device: tensor.new_empty(tensor.shape, device=device))
