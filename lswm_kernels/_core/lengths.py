"""`lengths` on its way to the device: checked, and uploaded without a wait."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lswm_kernels._core.checks import INTEGERS, check_tensor
from lswm_kernels._core.compat import assert_on_device, exporting_to_onnx
from lswm_kernels._core.ops import define
from lswm_kernels.runtime import devices

Lengths = Tensor | Sequence[int] | None


def lengths_tensor(lengths: Tensor | Sequence[int], rows: int) -> Tensor:
    """`lengths` as integers [rows], on the device where they are. Their values are not read."""
    if isinstance(lengths, (list, tuple, np.ndarray)):
        lengths = torch.tensor(lengths, dtype=None if len(lengths) else torch.int64, device="cpu")
    check_tensor("lengths", lengths, (rows,), INTEGERS)
    return cast(Tensor, lengths)


def checked_lengths(
    lengths: Tensor | Sequence[int], rows: int, steps: int, device: torch.device
) -> Tensor:
    """`lengths`, from a list or any device, as int64 [rows] on `device`; each is in 0..steps."""
    if exporting_to_onnx():  # which has no way to raise an error
        return lengths_tensor(lengths, rows).to(device, torch.int64)
    given: Any = lengths_tensor(lengths, rows)
    if hasattr(given, "device_mesh"):  # each process checks its own share
        from lswm_kernels._core.sharding import Shares

        return Shares(given).whole(_in_range(given.to_local(), steps), given.placements, given)
    return upload(_in_range(given, steps), device)


def _check_range(lengths: Tensor, steps: int) -> Tensor:
    lengths = lengths.to(torch.int64, copy=True)
    outside = (lengths < 0) | (lengths > steps)
    message = f"lengths must be between 0 and the input's length, {steps}"
    if devices.is_capturing(lengths.device):
        assert_on_device(~outside.any(), message)
    elif outside.any():
        raise ValueError(f"{message}, got {lengths[outside][0].item()}")
    return lengths


# An op, so that compiled and exported models keep the check.
_in_range = define(
    "lengths_in_range",
    _check_range,
    lambda lengths, _: torch.empty_like(lengths, dtype=torch.int64),
)


def padding_mask(lengths: Tensor, steps: int) -> Tensor:
    """[B, T], true past each row's length."""
    # `new_ones`, unlike `arange`, gives a DTensor for a DTensor.
    return lengths.new_ones(steps, dtype=torch.int64).cumsum(0) > lengths[:, None]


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
def _stage_and_copy(tensor: Tensor, *, device: torch.device) -> Tensor:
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


_upload = define(
    "upload",
    _stage_and_copy,
    lambda tensor, *, device: tensor.new_empty(tensor.shape, device=device),
    tags=[torch.Tag.cudagraph_unsafe],
)
