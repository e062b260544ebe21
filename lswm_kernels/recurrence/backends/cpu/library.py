"""Calls the C interface in csrc/cpu/lswm.h, whose structs are runs of 8-byte fields."""

import struct

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.cpu.plan import plan
from lswm_kernels.runtime import cpu

_SWEEP = "8q2P" + 2 * "P2q"
FORWARD = struct.Struct(_SWEEP + "P" + 2 * "P2q" + "P")
BACKWARD = struct.Struct(_SWEEP + "P" + 2 * "P2q" + "3Pd")


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def sequence(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride()[:2])


def call(
    entry: str,
    layout: struct.Struct,
    rows_and_steps: torch.Size,
    weight: Tensor,
    state: Tensor,
    control: Tensor | None,
    saved: Tensor | None,
    *other_fields: float,
) -> None:
    heads, _, width, _ = weight.shape
    shape = (rows_and_steps[0], rows_and_steps[1], heads, width)
    *choices, threaded = plan(*shape, torch.get_num_threads())
    fields = layout.pack(
        *shape,
        weight.element_size(),
        *choices,
        weight.data_ptr(),
        state.data_ptr(),
        *sequence(control),
        *sequence(saved),
        *other_fields,
    )
    cpu.call(entry, fields, threaded=threaded)
