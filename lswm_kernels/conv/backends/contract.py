"""What a backend of the long convolution provides: one call each way.

Shapes: B samples, H channels, L positions and G filters; all are at least 1, and G divides H.
Channel h uses filter h // (H / G).

    u, gates, y, and their gradients   [B, H, L]    one dtype
    resets                             [B, L]       bool, on any device; never with `circular`
    kernel and its gradient            [G, K]       1 ≤ K ≤ L
    reverse_kernel and its gradient    [G, R]       1 ≤ R < L; if circular, K + R ≤ L
    skip and its gradient              [H] or [G]
    bias and its gradient              [H]

The last four lines are fp32 (fp64 for fp64 u). Inputs have any strides: past 2³¹, or 0. An output
has a stride of 1 along its positions or along its channels; the taps' gradients are contiguous. A
call writes every element of each output that it is given, changes no input, waits for a GPU only
to read `resets`, and gives the same bits every time.

Together the taps are one impulse response f, with f[j] = kernel[j], f[−1−j] = reverse_kernel[j]
and skip added to f[0]. With ∗ for convolution and ⋆ for correlation, within each document:

    z = u·pre_gate               a = f ∗ z + bias
    y = post_gate·σ(a)           dpost_gate = dy·σ(a)
    g = dy·post_gate·σ′(a)       dbias = Σ g, over the samples and positions
    dz = f ⋆ g                   du = dz·pre_gate, dpre_gate = dz·u
    df = Σ z ⋆ g, over all the rows that use f

σ is the activation, or the identity. With an activation, g reads a, and so every operand.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Call(NamedTuple):
    u: Tensor
    kernel: Tensor
    skip: Tensor | None = None
    pre_gate: Tensor | None = None
    post_gate: Tensor | None = None
    reverse_kernel: Tensor | None = None
    circular: bool = False
    resets: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None  # "silu" or "gelu"

    @property
    def lookbehind(self) -> int:
        """How many earlier positions an output reads."""
        return self.kernel.shape[1] - 1

    @property
    def lookahead(self) -> int:
        """How many later positions an output reads."""
        return 0 if self.reverse_kernel is None else self.reverse_kernel.shape[1]

    @property
    def sharers(self) -> int:
        """How many channels use each filter."""
        return self.u.shape[1] // self.kernel.shape[0]


class Gradients(NamedTuple):
    """Where each operand's gradient goes; None if it is not wanted.

    The properties say what these gradients need in a call that has no activation.
    """

    u: Tensor | None
    kernel: Tensor | None
    skip: Tensor | None
    pre_gate: Tensor | None
    post_gate: Tensor | None
    reverse_kernel: Tensor | None
    bias: Tensor | None = None

    @property
    def needs_output(self) -> bool:
        """a = f ∗ z + bias"""
        return self.post_gate is not None

    @property
    def needs_dz(self) -> bool:
        return self.u is not None or self.pre_gate is not None

    @property
    def needs_df(self) -> bool:
        return self.kernel is not None or self.skip is not None or self.reverse_kernel is not None

    @property
    def needs_f(self) -> bool:
        return self.needs_output or self.needs_dz

    @property
    def needs_z(self) -> bool:
        return self.needs_output or self.needs_df

    @property
    def needs_g(self) -> bool:
        return self.needs_dz or self.needs_df or self.bias is not None

    def rows_read(self, call: Call) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The call's u, pre_gate and post_gate, with None for those that these gradients ignore."""
        needs_z = self.needs_z or call.activation is not None
        return (
            call.u if needs_z or self.pre_gate is not None else None,
            call.pre_gate if needs_z or self.u is not None else None,
            call.post_gate if self.needs_g else None,
        )


class Sweeps(Protocol):
    def forward(self, call: Call, y: Tensor) -> None:
        """Fills `y`."""

    def backward(self, call: Call, dy: Tensor, gradients: Gradients) -> None:
        """Fills the wanted gradients, and reads no operand that they do not depend on."""


class Backend(Sweeps, Protocol):
    """Each backend is a module with these functions."""

    def unsupported(self, device: torch.device, dtype: torch.dtype, length: int) -> str | None:
        """Why rows of this length cannot run here, and how to mend that; None if they can."""


def is_channel_last(rows: Tensor) -> bool:
    """Whether `rows` lies like the transpose of a [B, L, H] tensor."""
    _, channel_stride, position_stride = rows.stride()
    return bool(position_stride != 1 and channel_stride == 1)


def empty_rows(like: Tensor, channel_major: bool, channel_last: bool = False) -> Tensor:
    """Laid out as [B, L, H] if `channel_last`, as [H, B, L] if `channel_major`, or as shaped."""
    batch, channels, length = shape = like.shape
    if channel_last:
        return like.new_empty_strided(shape, (length * channels, 1, channels))
    if channel_major:
        return like.new_empty_strided(shape, (length, batch * length, 1))
    return like.new_empty(shape)
