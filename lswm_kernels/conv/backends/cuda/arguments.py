"""The structs of csrc/cuda/conv, and each kernel's parameters. A test checks them against C."""

from ctypes import c_int32
from typing import NamedTuple

from torch import Tensor

from lswm_kernels._core.tensors import unit_stride
from lswm_kernels.conv.backends.contract import Call


class Rows(NamedTuple):
    """[B, H, L] with a last stride of 1."""

    data: Tensor | None = None
    sample_stride: int = 0
    channel_stride: int = 0
    length: int = 0

    @staticmethod
    def of(rows: Tensor | None) -> "Rows":
        if rows is None:
            return NO_ROWS
        rows = unit_stride(rows)
        return Rows(rows, rows.stride(0), rows.stride(1), rows.shape[2])

    @property
    def in_aligned_pairs(self) -> bool:
        start = 0 if self.data is None else self.data.data_ptr() // self.data.element_size()
        return (start | self.sample_stride | self.channel_stride | self.length) % 2 == 0


NO_ROWS = Rows()


class Gated(NamedTuple):
    """Rows, and the factor that is applied as they are read or written."""

    rows: Rows = NO_ROWS
    gate: Rows = NO_ROWS

    @property
    def present(self) -> bool:
        return self.rows.data is not None


ABSENT = Gated()


class Output(NamedTuple):
    """Where f ∗ z goes."""

    y: Gated
    bias: Tensor | None = None  # contiguous
    g: Gated = ABSENT


class BackwardRows(NamedTuple):
    z: Gated
    g: Gated
    output: Gated  # takes σ(f ∗ z + bias)
    du: Gated  # these two take f ⋆ g
    dpre_gate: Gated
    bias: Tensor | None = None


class TapRows(NamedTuple):
    """[filters, length] in fp32 with a last stride of 1. A skip has a length of 1."""

    data: Tensor | None = None
    stride: int = 0
    length: int = 0

    @staticmethod
    def of(taps: Tensor | None) -> "TapRows":
        if taps is None:
            return TapRows()
        taps = taps if taps.ndim == 1 else unit_stride(taps)
        return TapRows(taps, taps.stride(0), taps.numel() // len(taps))


class Taps(NamedTuple):
    kernel: TapRows
    reverse: TapRows = TapRows()
    skip: TapRows = TapRows()


class ChannelTaps(NamedTuple):
    taps: Taps
    sharers: int
    skip_sharers: int

    @staticmethod
    def of(call: Call) -> "ChannelTaps":
        taps = Taps._make(map(TapRows.of, (call.kernel, call.reverse_kernel, call.skip)))
        return ChannelTaps(taps, call.sharers, 1 if has_own_skips(call) else call.sharers)


class OwnSkips(NamedTuple):
    values: Tensor | None = None
    stride: int = 0
    piece_levels: int = 0


def has_own_skips(call: Call) -> bool:
    """Whether channels that share a filter have different skips."""
    return call.skip is not None and len(call.skip) != len(call.kernel)


class Windows(NamedTuple):
    per_row: int
    hop: int
    lead: int
    first_filter: int = 0
    first_row: int = 0
    sharers: int = 1
    documents: Tensor | None = None  # int32 [count, 4]


class Spectrum(NamedTuple):
    taps: Taps
    spectra: Tensor
    filters: int


class TapGradients(NamedTuple):
    spectra: Tensor
    gradients: Taps
    filters: int


class Forward(NamedTuple):
    spectra: Tensor
    skips: OwnSkips
    z: Gated
    output: Output
    windows: Windows
    filters: int
    items: c_int32
    parts: c_int32


class Backward(NamedTuple):
    spectra: Tensor | None
    skips: OwnSkips
    rows: BackwardRows
    sums: Tensor | None
    skip_sums: Tensor | None
    bias_sums: Tensor | None
    windows: Windows
    filters: int
    items: c_int32
    parts: c_int32


class Ring(NamedTuple):
    pieces: Tensor
    slots: int
    lag: int
    counters: Tensor


class Pipeline(NamedTuple):
    spectra: Tensor
    skips: OwnSkips
    z: Gated
    output: Output
    windows: Windows
    ring: Ring
    items: c_int32
    jobs: c_int32


class SplitTaps(NamedTuple):
    taps: Taps
    pieces: Tensor
    filters: int


class MergeTaps(NamedTuple):
    gradients: Taps
    pieces: Tensor
    filters: int


class SplitRows(NamedTuple):
    own: Gated
    whole: Gated
    windows: Windows
    own_items: c_int32
    pieces: Tensor
    filters: int


class MergeRows(NamedTuple):
    output: Output
    du: Gated
    dpre_gate: Gated
    windows: Windows
    output_items: c_int32
    pieces: Tensor
    filters: int


def bias_of(call: Call) -> Tensor | None:
    return None if call.bias is None else call.bias.contiguous()
