"""The structs of csrc/cuda/recurrence, field for field. A test compares them."""

from typing import NamedTuple

from torch import Tensor

from lswm_kernels.recurrence.backends.contract import Backward, Forward


class Reversal(NamedTuple):
    first_head: int
    lengths: Tensor | None


class Sizes(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    rows_per_turn: int
    turns: int
    first_job: int
    ring_buffers: int
    steps_per_fence: int
    reversal: Reversal


class Strides(NamedTuple):
    """In bytes."""

    row: int = 0
    step: int = 0
    head: int = 0


class Sequence(NamedTuple):
    data: Tensor | None = None
    strides: Strides = Strides()


class Workspace(NamedTuple):
    tiles: Tensor
    scales: Tensor | None
    rings: Tensor | None
    parked: Tensor | None


class Matrices(NamedTuple):
    data: Tensor
    width: int
    output_stride: int
    input_stride: int


class ForwardCall(NamedTuple):
    sizes: Sizes
    workspace: Workspace
    bias: Tensor
    output_gain: Tensor | None
    first_state: Tensor
    control: Sequence
    x: Sequence
    y: Sequence
    saved: Sequence
    last_state: Tensor


class BackwardCall(NamedTuple):
    sizes: Sizes
    workspace: Workspace
    output_gain: Tensor | None
    first_state: Tensor
    last_gradient: Tensor
    control: Sequence
    saved: Sequence
    dy: Sequence
    dx: Sequence
    tape: Sequence
    plane_stride: int
    first_gradient: Tensor


class GradientsCall(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    pieces: int
    first_state: Tensor
    control: Sequence
    saved: Sequence
    tape: Sequence
    plane_stride: int
    dweight: Tensor
    dbias: Tensor


class InputsCall(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    x_heads: int
    lanes: int
    in_fours: int
    reversal: Reversal
    input_scale: Tensor | None
    control: Sequence
    x: Sequence
    swept: Sequence
    dx: Sequence


def reversal_of(call: Forward | Backward) -> Reversal:
    return Reversal(call.sizes.heads - call.reversed_heads, call.lengths)


def sequence(tensor: Tensor | None, head_stride: int) -> Sequence:
    if tensor is None:
        return Sequence()
    size, strides = tensor.itemsize, tensor.stride()
    return Sequence(tensor, Strides(strides[0] * size, strides[1] * size, head_stride * size))


def control_words(control: Tensor | None) -> Sequence:
    return sequence(None if control is None else control.int().contiguous(), 0)
