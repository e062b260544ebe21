"""Launches the three-pass form: split rows into pieces, convolve those on chip, and merge them.

The pieces are written and soon read back, so the filters go through a few at a time, and their
pieces stay in L2. Each such round takes three launches, in either direction. `Pipeline` does
all the rounds of a forward in one launch.
"""

from collections.abc import Iterator
from ctypes import c_int32
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.conv.backends.cuda import arguments, kernels
from lswm_kernels.conv.backends.cuda.arguments import (
    ABSENT,
    BackwardRows,
    Gated,
    Output,
    Rows,
    TapRows,
    Taps,
    Windows,
)
from lswm_kernels.conv.backends.cuda.on_chip import Group, OnChip, Sums, Wanted
from lswm_kernels.conv.backends.cuda.plan import PIECES_SHARE_OF_L2
from lswm_kernels.runtime import ceil_div, cuda


class ThreePass:
    """The steps of `whole`, for a transform too large for the chip.

    To the inner pass, each window is a sample and each piece of a filter is a filter.
    """

    def __init__(self, whole: OnChip, log_piece: int, round_filters: int) -> None:
        self.whole, self.levels, self.round_filters = (
            whole,
            whole.log_size - log_piece,
            round_filters,
        )
        pieces = kernels.RowFormat(
            torch.float32, kernels.Framing.WHOLE, paired=True, own_skips=whole.rows.own_skips
        )
        self.inner = whole._replace(
            log_size=log_piece, rows=pieces, filters=whole.filters << self.levels
        )
        self.piece_length = 2 << log_piece
        outer = whole.rows._replace(paired=False, own_skips=False)
        self.split_rows = outer._replace(activation=kernels.Activation.NONE, writes_g=False)
        self.merge_rows = outer._replace(wide_g=False)

    def spectrum(self, taps: Taps) -> Tensor:
        pieces = self.inner.scratch(self.inner.filters, self.piece_length)
        self._launch("split_taps", None, arguments.SplitTaps(taps, pieces, self.whole.filters))
        return self.inner.spectrum(Taps(TapRows.of(pieces)), into=pieces)

    def forward(self, f: Tensor, group: Group, z: Gated, y: Output) -> None:
        for part, windows, inner, inner_group, pieces in self._rounds(group, group.items):
            count, rows = inner.filters >> self.levels, Gated(Rows.of(pieces))
            split = arguments.SplitRows(ABSENT, z, windows, c_int32(0), pieces, count)
            self._launch("split_rows", self.split_rows, split)
            inner.forward(f[part], inner_group, rows, Output(rows))
            merge = arguments.MergeRows(
                y, ABSENT, ABSENT, windows, c_int32(group.items), pieces, count
            )
            self._launch("merge_rows", self.merge_rows, merge)

    def backward(self, f: Tensor | None, group: Group, rows: BackwardRows, wanted: Wanted) -> Sums:
        """As `OnChip.backward`, with no bias. The pieces of z come first, and then those of g."""
        df, output, dz = wanted.df, rows.output.present, rows.du.present or rows.dpre_gate.present
        z_items, g_items = group.items * (df or output), group.items * (df or dz)
        merged = slice(0 if output else z_items, None if dz else z_items)
        spectrum = self.inner.scratch(self.inner.filters, self.piece_length) if df else None
        by_piece = []
        for part, windows, inner, inner_group, pieces in self._rounds(group, z_items + g_items):
            count = inner.filters >> self.levels
            split = arguments.SplitRows(rows.z, rows.g, windows, c_int32(z_items), pieces, count)
            self._launch("split_rows", self.split_rows, split)
            z = Gated(Rows.of(pieces)) if z_items else ABSENT
            g = Gated(Rows.of(pieces[z_items:])) if g_items else ABSENT
            in_place = BackwardRows(z, g, z if output else ABSENT, g if dz else ABSENT, ABSENT)
            f_part, df_part = (None if x is None else x[part] for x in (f, spectrum))
            overlap = inner.backward(f_part, inner_group, in_place, wanted, into=df_part).skip
            by_piece += [] if overlap is None else [overlap]
            if output or dz:
                to = Output(rows.output), rows.du, rows.dpre_gate
                merge = arguments.MergeRows(
                    *to, windows, c_int32(group.items * output), pieces[merged], count
                )
                self._launch("merge_rows", self.merge_rows, merge)
        if not by_piece:
            return Sums(spectrum, None)
        return Sums(spectrum, torch.cat(by_piece).view(self.whole.filters, -1, group.items).mean(1))

    def tap_gradients(self, df: Tensor, gradients: Taps) -> None:
        pieces = self.inner.scratch(self.inner.filters, self.piece_length)
        self.inner.tap_gradients(df, Taps(TapRows.of(pieces)))
        self._launch("merge_taps", None, arguments.MergeTaps(gradients, pieces, self.whole.filters))

    def _rounds(
        self, group: Group, items: int
    ) -> Iterator[tuple[slice, Windows, OnChip, Group, Tensor]]:
        """Each round's part of the spectra, its outer windows, its inner pass, and its pieces."""
        most = min(self.round_filters, self.whole.filters)
        scratch = self.inner.scratch(items * (most << self.levels), self.piece_length)
        for first in range(0, self.whole.filters, most):
            count, skips = min(most, self.whole.filters - first) << self.levels, group.skips
            if skips.values is not None:
                skips = skips._replace(values=skips.values[first:], piece_levels=self.levels)
            if first == 0 or count < most << self.levels:
                inner = self.inner._replace(filters=count)
                pieces = scratch[: items * count].view(items, count, -1)
            yield (
                slice(first << self.levels, (first << self.levels) + count),
                group.windows._replace(first_filter=group.windows.first_filter + first),
                inner,
                Group(Windows(1, self.piece_length, 0), group.items, skips),
                pieces,
            )

    def _launch(self, name: str, rows: kernels.RowFormat | None, parameters: Any) -> None:
        kernel = kernels.outer(name, self.levels, self.inner.log_size, self.whole.limits, rows)
        blocks = parameters.pieces.numel() // (2 << kernels.tile_transform(self.levels).log_size)
        cuda.launch(kernel, self.whole.device, blocks, *parameters)


class Pipeline(ThreePass):
    """The same steps, but the forward is one launch: see pipeline.cu."""

    def forward(self, f: Tensor, group: Group, z: Gated, y: Output) -> None:
        whole, limits = self.whole, self.whole.limits
        kernel = kernels.pipeline(self.levels, limits, whole.rows._replace(paired=False))
        wave = limits.multiprocessors * int(dict(kernel.defines)["RESIDENT_BLOCKS"])
        tile = kernels.tile_transform(self.levels, kernels.LOG_PIECE)
        step_tasks = (2 << whole.log_size - tile.log_size) + (1 << self.levels)
        # A pass should end a wave or two of blocks before the next one needs it.
        cached = int(limits.l2_cache * PIECES_SHARE_OF_L2) // (
            kernels.POINT_BYTES << whole.log_size
        )
        lag = max(1, min(ceil_div(2 * wave, step_tasks), (cached - 1) // 3))
        jobs = whole.filters * group.items
        slots = min(3 * lag + 1, jobs)
        counters = torch.zeros(1 + 3 * jobs, dtype=torch.int32, device=whole.device)
        ring = arguments.Ring(whole.scratch(slots, 2 << whole.log_size), slots, lag, counters)
        parameters = arguments.Pipeline(
            f, group.skips, z, y, group.windows, ring, c_int32(group.items), c_int32(jobs)
        )
        cuda.launch(kernel, whole.device, min(wave, jobs * step_tasks), *parameters)
