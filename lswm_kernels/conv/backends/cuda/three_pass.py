"""Launches the three-pass form: split rows into pieces, convolve those on chip, and merge them."""

from ctypes import c_int32
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.conv.backends.cuda import arguments, kernels
from lswm_kernels.conv.backends.cuda.arguments import ABSENT, Gated, Rows, TapRows, Taps, Windows
from lswm_kernels.conv.backends.cuda.on_chip import BackwardRows, Group, OnChip
from lswm_kernels.runtime import cuda


class ThreePass:
    """The steps of `whole`, for a transform too large for the chip.

    To the inner pass, each window is a sample and each piece of a filter is a filter.
    """

    def __init__(self, whole: OnChip, log_piece: int) -> None:
        self.whole, self.levels = whole, whole.log_size - log_piece
        pieces = kernels.RowFormat(
            torch.float32, kernels.Framing.WHOLE, paired=True, own_skips=whole.rows.own_skips
        )
        self.inner = whole._replace(
            log_size=log_piece, rows=pieces, filters=whole.filters << self.levels
        )
        self.piece_length = 2 << log_piece
        self.outer_rows = whole.rows._replace(paired=False, own_skips=False)

    def spectrum(self, taps: Taps) -> Tensor:
        pieces = self.inner.scratch(self.inner.filters, self.piece_length)
        self._launch("split_taps", None, arguments.SplitTaps(taps, pieces, self.whole.filters))
        return self.inner.spectrum(Taps(TapRows.of(pieces)))

    def forward(self, f: Tensor, group: Group, z: Gated, y: Gated) -> None:
        pieces = self._split(group, z, own_only=False)
        self.inner.forward(f, self._inner_group(group), pieces, pieces)
        self._merge(group, pieces, y)

    def backward(
        self, f: Tensor | None, group: Group, rows: BackwardRows, df: bool, overlaps: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        output, dz = rows.output.present, [to for to in (rows.du, rows.dpre_gate) if to.present]
        z = self._split(group, rows.z, own_only=True) if df or output else ABSENT
        g = self._split(group, rows.g, own_only=False) if df or dz else ABSENT
        in_place = BackwardRows(z, g, z if output else ABSENT, g if dz else ABSENT, ABSENT)
        spectrum, by_piece = self.inner.backward(
            f, self._inner_group(group), in_place, df, overlaps
        )
        if output:
            self._merge(group, z, rows.output)
        if dz:
            self._merge(group, g, *dz)
        if by_piece is None:
            return spectrum, None
        return spectrum, by_piece.view(self.whole.filters, -1, group.items).mean(1)

    def tap_gradients(self, df: Tensor, gradients: Taps) -> None:
        pieces = self.inner.scratch(self.inner.filters, self.piece_length)
        self.inner.tap_gradients(df, Taps(TapRows.of(pieces)))
        self._launch("merge_taps", None, arguments.MergeTaps(gradients, pieces, self.whole.filters))

    def _inner_group(self, group: Group) -> Group:
        skips = group.skips._replace(piece_levels=self.levels)
        return Group(Windows(1, self.piece_length, 0), group.items, skips)

    def _split(self, group: Group, source: Gated, *, own_only: bool) -> Gated:
        pieces = self.inner.scratch(group.items, self.inner.filters, self.piece_length)
        parameters = arguments.SplitRows(
            source, group.windows, c_int32(own_only), pieces, self.whole.filters
        )
        self._launch("split_rows", self.outer_rows, parameters)
        return Gated(Rows.of(pieces))

    def _merge(self, group: Group, pieces: Gated, to: Gated, also_to: Gated = ABSENT) -> None:
        assert pieces.rows.data is not None
        parameters = arguments.MergeRows(
            to, also_to, group.windows, pieces.rows.data, self.whole.filters
        )
        self._launch("merge_rows", self.outer_rows, parameters)

    def _launch(self, name: str, rows: kernels.RowFormat | None, parameters: Any) -> None:
        kernel = kernels.outer(name, self.levels, self.inner.log_size, self.whole.limits, rows)
        blocks = parameters.pieces.numel() // (2 << kernels.tile_transform(self.levels).log_size)
        cuda.launch(kernel, self.whole.device, blocks, *parameters)
