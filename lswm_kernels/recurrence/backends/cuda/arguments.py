"""The structs of csrc/cuda/recurrence, field for field. A test compares them."""

from typing import NamedTuple

from torch import Tensor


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
    first_state: Tensor
    control: Sequence
    x: Sequence
    y: Sequence
    saved: Sequence
    last_state: Tensor


class BackwardCall(NamedTuple):
    sizes: Sizes
    workspace: Workspace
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
