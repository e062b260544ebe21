"""What a backend of the recurrence provides: one sweep each way, which is a pass over all steps.

Shapes: B rows, T steps, H heads of width d, and D = H·d; all are at least 1.

    y, dy          [B, T, D]      the operands' dtype
    x, dx          [B, T, D]      that dtype; with `input_scale`, also fp32 beside 16 bits
    saved          [B, T, S]      the operands' dtype; S = 8·D, in an order of the backend's choice
    control        [B, T]         uint8 `Control` values; None means RUN throughout
    weight         [H, 6, d, d]   that dtype, or fp32 beside 16 bits; contiguous
    bias           [H, 6, d]      the state's dtype; contiguous
    state, dstate  [B, 5, D]      h, c, q, k, v in fp32 (fp64 for fp64 x); contiguous
    input_scale    [2]            the state's dtype
    output_gain    []             likewise
    lengths        [B]            int64 from 0 to T; contiguous

The last `reversed_heads` heads, which are none, half or all, take each row's first `lengths` steps
in reverse; all T without `lengths`. x, y, dy and dx lie in the order of time, and `saved` and
`control` in the order in which a head takes its steps. If half of the heads are reversed, x may be
[B, T, D / 2], which both halves then read. dx is as wide as ever. Cut in time, such a call means
something else, though it stays within its tensors.

With one head, `weight` and `bias` may lack their first axis, so read the sizes from `sizes`.

The first four lines may be slices over rows and steps. Their last stride is 1, and their other
strides are arbitrary: past 2³¹, or 0 in an input. Only `saved` is sure to be aligned, to the S
values of a step.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lswm_kernels._core.tensors import unit_stride

SAVED_FIELDS = 8  # `Saved` in csrc/common/cell.h


class Sizes(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int  # of one head


class Forward(NamedTuple):
    """A forward sweep. It fills `y` and `saved` where they are given."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    state: Tensor  # before the first step
    control: Tensor | None = None
    y: Tensor | None = None
    saved: Tensor | None = None
    input_scale: Tensor | None = None  # applied to x first; see `recurrence.input_scale`
    output_gain: Tensor | None = None  # y is this times h; the state's h is not scaled
    reversed_heads: int = 0
    lengths: Tensor | None = None

    @property
    def sizes(self) -> Sizes:
        return _sizes(self.x, self.weight)

    @property
    def operand(self) -> Tensor:
        """A sequence in the operands' dtype. With neither output, x must be one."""
        return self.y if self.y is not None else self.x if self.saved is None else self.saved

    def over(self, steps: slice) -> "Forward":
        """The call with its sequences cut down to these steps."""
        return self._replace(**_sliced(self, steps, "x", "control", "y", "saved"))


class Backward(NamedTuple):
    """A backward sweep over what a forward sweep saved. It fills `dx` where that is given."""

    saved: Tensor
    weight: Tensor
    bias: Tensor
    state: Tensor  # before the first step; its h is not read
    dstate: Tensor  # the gradient of the state after the last step
    control: Tensor | None = None
    dy: Tensor | None = None  # None means zeros
    dx: Tensor | None = None
    # Each step that runs clamps the five gradients that it hands back, but not dx, to ± this.
    # NaN stays NaN.
    grad_clip: float | None = None
    parameter_gradients: bool = True
    input_scale: Tensor | None = None
    x: Tensor | None = None  # given with `input_scale`
    output_gain: Tensor | None = None
    reversed_heads: int = 0
    lengths: Tensor | None = None

    @property
    def clip_limit(self) -> float:
        """`grad_clip` as the kernels take it: infinite for none."""
        return math.inf if self.grad_clip is None else float(self.grad_clip)

    @property
    def sizes(self) -> Sizes:
        return _sizes(self.saved, self.weight)

    @property
    def operand(self) -> Tensor:
        return self.saved

    def over(self, steps: slice) -> "Backward":
        """The call with its sequences cut down to these steps."""
        return self._replace(**_sliced(self, steps, "saved", "control", "dy", "dx", "x"))


class Gradients(NamedTuple):
    """Contiguous, in the state's dtype, and shaped like the call's tensors of the same names."""

    state: Tensor
    weight: Tensor | None = None  # this and the next only with `parameter_gradients`
    bias: Tensor | None = None

    def preceded_by(self, earlier: "Gradients") -> "Gradients":
        """The gradients of these steps together with the steps just before them."""
        if self.weight is None or self.bias is None:
            return earlier
        assert earlier.weight is not None and earlier.bias is not None
        return Gradients(earlier.state, earlier.weight + self.weight, earlier.bias + self.bias)


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether torch's setting lets a GPU round operands of this dtype to TF32."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def input_dtype(x: Tensor, operands: torch.dtype, input_scale: Tensor | None) -> torch.dtype:
    """The dtype in which a call holds x. Rounded before it is limited, x could overflow."""
    wide = input_scale is not None and x.dtype != operands and operands.itemsize == 2
    return torch.float32 if wide else operands


def as_input(x: Tensor, operands: torch.dtype, input_scale: Tensor | None) -> Tensor:
    """x as a call must hold it."""
    return unit_stride(x if x.dtype == operands else x.to(input_dtype(x, operands, input_scale)))


def empty_saved(x: Tensor, operands: torch.dtype) -> Tensor:
    """Room for what a backend saves over the steps of x."""
    rows, steps, features = x.shape
    return x.new_empty((rows, steps, SAVED_FIELDS * features), dtype=operands)


def _sizes(sequence: Tensor, weight: Tensor) -> Sizes:
    (rows, steps, _), shape = sequence.shape, weight.shape
    return Sizes(rows, steps, shape[0] if len(shape) == 4 else 1, shape[-1])


def _sliced(call: Forward | Backward, steps: slice, *names: str) -> dict[str, Any]:
    return {name: value[:, steps] for name in names if (value := getattr(call, name)) is not None}


class Sweeps(Protocol):
    """The two sweeps of a backend, or of a schedule that is built on one.

    A sweep writes every element of each output that it is given, changes no input, gives the same
    bits every time, and does not depend on autocast. A backend's sweep never waits for a GPU.
    """

    def forward(self, call: Forward) -> Tensor:
        """Returns the state after the last step."""

    def backward(self, call: Backward) -> Gradients:
        """Returns the gradients of the state before the first step, and of the parameters."""


class Backend(Sweeps, Protocol):
    """What the ops and the schedules ask of a backend.

    Each of `BACKENDS` is a module with these functions, and with `unsupported(device, dtype,
    width)`, which says why such heads cannot run there and how to mend that, or gives None.
    """

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        """[..., S] -> [..., 4, D]: c, q, k and v after the steps that saved these values."""

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        """How many rows fill the device: beyond this, time grows in proportion to the rows."""
