"""Launches the kernels that hold a whole transform in one block."""

from ctypes import c_int32
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.conv.backends.cuda import arguments, kernels
from lswm_kernels.conv.backends.cuda.arguments import (
    BackwardRows,
    Gated,
    Output,
    OwnSkips,
    Taps,
    Windows,
)
from lswm_kernels.conv.backends.cuda.plan import share_out
from lswm_kernels.runtime import ceil_div, cuda
from lswm_kernels.runtime.devices import GpuLimits


class Group(NamedTuple):
    """The windows that go through together: the same `items` for each of a form's filters."""

    windows: Windows
    items: int
    skips: OwnSkips


class Sums(NamedTuple):
    """What a group adds to the gradients that are summed over rows; None if it is not wanted."""

    df: Tensor | None  # its spectrum
    skip: Tensor | None  # [filters, items]: Σ z·g
    bias: Tensor | None = None  # [filters, items]: Σ g


class Wanted(NamedTuple):
    """Which `Sums`."""

    df: bool
    skip: bool
    bias: bool


class OnChip(NamedTuple):
    """The steps of a convolution with `filters` filters. Spectra are [filters, 2M] in fp32."""

    device: torch.device
    limits: GpuLimits
    log_size: int
    rows: kernels.RowFormat
    filters: int

    def spectrum(self, taps: Taps, into: Tensor | None = None) -> Tensor:
        spectra = self.scratch(self.filters, 2 << self.log_size) if into is None else into
        self._for_each_filter("spectrum", arguments.Spectrum(taps, spectra, self.filters))
        return spectra

    def forward(
        self, f: Tensor, group: Group, z: Gated, y: Output, name: str = "forward", together: int = 1
    ) -> None:
        """The kernel `name` gives a block `together` neighbouring items at each turn."""
        turns = group.items // together
        blocks, parts = share_out(self.log_size, False, self.filters, turns, self.limits)
        parameters = arguments.Forward(
            f, group.skips, z, y, group.windows, self.filters, c_int32(group.items), c_int32(parts)
        )
        self._for_each_window(name, blocks, parameters)

    def backward(
        self,
        f: Tensor | None,
        group: Group,
        rows: BackwardRows,
        wanted: Wanted,
        into: Tensor | None = None,
    ) -> Sums:
        """Where a block holds one team, `into` may say where df's spectrum is to go."""
        blocks, parts = share_out(self.log_size, True, self.filters, group.items, self.limits)
        transform, size = kernels.Transform(self.log_size, self.log_size), 1 << self.log_size
        sums = into
        if wanted.df and (into is None or parts > 1):
            sums = self.scratch(blocks // parts, parts, transform.teams * 2 * size)
        by_thread = self.filters, group.items, transform.team_threads
        skip_sums = self.scratch(*by_thread) if wanted.skip else None
        bias_sums = self.scratch(*by_thread) if wanted.bias else None
        parameters = arguments.Backward(
            f,
            group.skips,
            rows,
            sums=sums,
            skip_sums=skip_sums,
            bias_sums=bias_sums,
            windows=group.windows,
            filters=self.filters,
            items=c_int32(group.items),
            parts=c_int32(parts),
        )
        self._for_each_window("backward", blocks, parameters)
        if sums is not None:
            sums = torch.sum(sums, 1, out=into) if parts > 1 else sums
            sums = sums if into is not None else sums.view(-1, 2 * size)[: self.filters]
        return Sums(
            sums,
            None if skip_sums is None else skip_sums.sum(2).div_(size),
            None if bias_sums is None else bias_sums.sum(2),
        )

    def tap_gradients(self, df: Tensor, gradients: Taps) -> None:
        self._for_each_filter("tap_gradients", arguments.TapGradients(df, gradients, self.filters))

    def scratch(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _for_each_filter(self, name: str, parameters: tuple[Any, ...]) -> None:
        kernel = kernels.on_chip(name, self.log_size, self.limits)
        blocks = ceil_div(self.filters, kernels.Transform(self.log_size, self.log_size).teams)
        cuda.launch(kernel, self.device, blocks, *parameters)

    def _for_each_window(self, name: str, blocks: int, parameters: tuple[Any, ...]) -> None:
        kernel = kernels.on_chip(name, self.log_size, self.limits, self.rows)
        cuda.launch(kernel, self.device, blocks, *parameters)


class Halves(NamedTuple):
    """The causal forward of rows that are up to twice as long as `half`'s: see halves.cu."""

    half: OnChip

    def spectrum(self, taps: Taps) -> Tensor:
        half = self.half
        spectra = half.scratch(2 * half.filters, 2 << half.log_size)
        kernel = kernels.on_chip("half_spectra", half.log_size, half.limits)
        parameters = arguments.Spectrum(taps, spectra, half.filters)
        cuda.launch(kernel, half.device, len(spectra), *parameters)
        return spectra

    def forward(self, f: Tensor, group: Group, z: Gated, y: Output) -> None:
        self.half.forward(f, group, z, y, "halves", together=2)
