"""The parameters and structs of csrc/cuda/recurrence, field for field. A test compares them."""

from typing import NamedTuple

from torch import Tensor


class Sizes(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    rows_per_team: int


class Strides(NamedTuple):
    """In bytes."""

    row: int = 0
    step: int = 0
    head: int = 0


class Sequence(NamedTuple):
    data: Tensor | None = None
    strides: Strides = Strides()


class PackedWeights(NamedTuple):
    tiles: Tensor
    scales: Tensor


Plane = Tensor | None


class TapePlanes(NamedTuple):
    errors: tuple[Plane, Plane, Plane, Plane, Plane, Plane] = (None,) * 6
    operands: tuple[Plane, Plane, Plane, Plane, Plane] = (None,) * 5
    strides: Strides = Strides()


class PackParameters(NamedTuple):
    weight: Tensor
    width: int
    output_stride: int
    input_stride: int
    packed: PackedWeights


class ForwardParameters(NamedTuple):
    sizes: Sizes
    packed: PackedWeights
    bias: Tensor
    first_state: Tensor
    control_tensor: Sequence
    x_tensor: Sequence
    y_tensor: Sequence
    saved_tensor: Sequence
    last_state: Tensor


class BackwardParameters(NamedTuple):
    sizes: Sizes
    packed: PackedWeights
    first_state: Tensor
    last_gradient: Tensor
    control_tensor: Sequence
    saved_tensor: Sequence
    dy_tensor: Sequence
    dx_tensor: Sequence
    planes: TapePlanes
    first_gradient: Tensor
    clip: float
