"""What a step of a convolution's slots takes, and the form of it that runs on any device."""

from typing import NamedTuple

from torch import Tensor

from lswm_kernels._core.decoder import without_paused
from lswm_kernels._core.decoder_kernels import ELEMENT_KINDS
from lswm_kernels._core.tensors import cast, widened
from lswm_kernels.conv.decoder import rings as plain
from lswm_kernels.conv.decoder.filters import Filters
from lswm_kernels.conv.decoder.rings import Rings
from lswm_kernels.conv.stream import gated


class Inputs(NamedTuple):
    """With any strides."""

    u: Tensor  # [slots, H]
    active: Tensor | None = None  # [slots] booleans
    pre_gate: Tensor | None = None  # the gates are like u
    post_gate: Tensor | None = None


class ConvStep(NamedTuple):
    """The kernels' arguments, as in csrc/common/decoder.h."""

    element: int
    slots: int
    channels: int
    filters: int
    span: int
    tap_count: int
    u: Tensor
    u_stride: int
    pre_gate: Tensor | None
    pre_gate_stride: int
    post_gate: Tensor | None
    post_gate_stride: int
    active: Tensor | None
    y: Tensor  # contiguous
    positions: Tensor
    chunk: Tensor
    ring: Tensor
    first_taps: Tensor
    taps: Tensor
    spectra: Tensor

    @classmethod
    def of(cls, inputs: Inputs, rings: Rings, filters: Filters, outputs: int) -> "ConvStep":
        """With a new y [slots, outputs]."""
        u, active, pre_gate, post_gate = inputs
        (slots, channels, span), (count, tap_count) = rings.ring.shape, filters.taps.shape
        return cls._make(
            (ELEMENT_KINDS[u.dtype], slots, channels, count, span, tap_count)
            + _with_stride(u)
            + ((None, 0) if pre_gate is None else _with_stride(pre_gate))
            + ((None, 0) if post_gate is None else _with_stride(post_gate))
            + (active if active is None else active.contiguous(), u.new_empty(slots, outputs))
            + rings
            + filters
        )


def _with_stride(rows: Tensor) -> tuple[Tensor, int]:
    between_slots, between_channels = rows.stride()
    return (rows, between_slots) if between_channels == 1 else (rows.contiguous(), rows.shape[1])


def step(inputs: Inputs, rings: Rings, filters: Filters, backend: str | None) -> Tensor:
    """The kernels' specification."""
    u, active, pre_gate, post_gate = inputs
    y = plain.step(gated(widened(u), pre_gate), active, rings, filters, backend)
    return cast(without_paused(gated(y, post_gate), active), u.dtype).contiguous()
