"""The structs of csrc/cpu/recurrence/lswm.h, field for field. A test holds the two together."""

from typing import NamedTuple

from torch import Tensor


class Sequence(NamedTuple):
    data: Tensor | None
    row_stride: int
    step_stride: int


_ABSENT = Sequence(None, 0, 0)


def sequence(tensor: Tensor | None) -> Sequence:
    if tensor is None:
        return _ABSENT
    strides = tensor.stride()
    return Sequence(tensor, strides[0], strides[1])


class Sweep(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    element_size: int
    row_groups: int
    crew_size: int
    pack_weights: bool
    weight: Tensor
    state: Tensor
    input_scale: Tensor | None
    output_gain: Tensor | None
    x: Sequence
    control: Sequence
    saved: Sequence


class ForwardArguments(NamedTuple):
    sweep: Sweep
    bias: Tensor
    y: Sequence
    final_state: Tensor


class BackwardArguments(NamedTuple):
    sweep: Sweep
    dfinal_state: Tensor
    dy: Sequence
    dx: Sequence
    dstate: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    grad_clip: float
