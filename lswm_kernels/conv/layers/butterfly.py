"""The learned butterfly (Monarch) convolution of Fu et al. (arXiv 2302.06646)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lswm_kernels._core.tensors import widened
from lswm_kernels.conv import migrations
from lswm_kernels.conv.backends.documents import refuse_capture_of_resets
from lswm_kernels.conv.reference import documents, for_each_channel

RADIX = 16


class Butterfly(nn.Module):
    """A two-sided FFT convolution whose forward transforms are learned; the inverse is fixed.

    The transform's size is set by `max_len`. The input goes through in blocks of half that size, so
    a row's result does not depend on how far it is padded.
    """

    def __init__(self, max_len: int, **factory: Any) -> None:
        super().__init__()
        radices = radices_for(2 * max_len)
        self.block = math.prod(radices) // 2
        self.input_transform = LearnedTransform(radices, **factory)
        self.kernel_transform = LearnedTransform(radices, **factory)

    def forward(
        self, z: Tensor, kernel: Tensor, reverse_kernel: Tensor, resets: Tensor | None = None
    ) -> Tensor:
        """z [B, H, L] and kernels [G, max_len], all fp32 or all fp64 -> [B, H, L]."""
        if z.numel() == 0:  # torch.fft refuses it; DDP still waits for every gradient
            offsets = *self.input_transform.offsets(), *self.kernel_transform.offsets()
            return z + sum(each.sum() for each in (kernel, reverse_kernel, *offsets))
        if resets is None:
            return self.convolve(z, kernel, reverse_kernel)
        # A learned transform depends on where its input starts, so each document goes alone.
        refuse_capture_of_resets(z.device)
        rows = [
            torch.cat(
                [self.convolve(part, kernel, reverse_kernel) for part in documents(row, starts)], 2
            )
            for row, starts in zip(z.split(1), resets.cpu(), strict=True)
        ]
        return torch.cat(rows)

    def convolve(self, z: Tensor, kernel: Tensor, reverse_kernel: Tensor) -> Tensor:
        block, (_, channels, length) = self.block, z.shape
        blocks = (length + block - 1) // block
        rows = pad(z, (0, blocks * block - length)).unflatten(2, (blocks, block))
        spectra = self.input_transform(rows.permute(3, 2, 0, 1))  # [frequency, blocks, B, H]

        # Delays from −2·block up to 2·block, in four quarters.
        sides = [pad(taps, (0, 2 * block - taps.shape[1])) for taps in (reverse_kernel, kernel)]
        far_ahead, ahead, behind, far_behind = torch.cat([sides[0].flip(1), sides[1]], 1).chunk(
            4, 1
        )
        product = spectra * self.response(behind, ahead, channels)
        if blocks > 1:
            from_previous = spectra[:, :-1] * self.response(far_behind, behind, channels)
            from_next = spectra[:, 1:] * self.response(ahead, far_ahead, channels)
            nothing = torch.zeros_like(product[:, :1])
            product = product + torch.cat([nothing, from_previous], 1)
            product = product + torch.cat([from_next, nothing], 1)
        return (
            torch.fft.ifft(product.permute(2, 3, 1, 0)).real[..., :block].flatten(2)[..., :length]
        )

    def response(self, lower: Tensor, upper: Tensor, channels: int) -> Tensor:
        """The spectrum [frequency, 1, 1, H] of the circulant with these lower and upper halves."""
        spectra = self.kernel_transform(torch.cat([lower, upper], 1).T)
        return for_each_channel(spectra.T, channels).T[:, None, None]


class Offsets(nn.Module):
    """Each stage's matrix, as its offset from the DFT, in real pairs.

    So the transform starts as the exact FFT even in a 16-bit layer, and casts and optimisers see
    real parameters. Unlike a `ParameterList` this module is called, so its hooks run.
    """

    def __init__(self, offsets: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.stages = len(offsets)
        for stage, offset in enumerate(offsets):
            self.register_parameter(f"{stage}", offset)

    def reset_parameters(self) -> None:
        for offset in self.parameters():
            nn.init.zeros_(offset)

    def forward(self) -> list[Tensor]:
        return [widened(getattr(self, f"{stage}")).clone() for stage in range(self.stages)]


class LearnedTransform(nn.Module):
    """Cooley-Tukey stages with fixed twiddles, each with a learned matrix in place of its DFT."""

    def __init__(self, radices: list[int], **factory: Any) -> None:
        super().__init__()
        self.radices = radices
        self.offsets = Offsets([nn.Parameter(torch.zeros(r, r, 2, **factory)) for r in radices])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.unpickled_transform(self)

    def forward(self, signal: Tensor) -> Tensor:
        """Real [size or size / 2, ...] -> complex [size, ...]; a missing half is taken as zero."""
        size = math.prod(self.radices)
        x = torch.complex(signal, signal.new_zeros(())).contiguous().flatten(1)
        for radix, offset in zip(self.radices, self.offsets(), strict=True):
            # x is [position, digits of the frequency so far × rows]. A stage trades the position's
            # top digit for the frequency's next, so the spectrum ends in order with no transpose.
            rest = size // radix
            matrix = roots(radix, radix, radix, signal) + torch.view_as_complex(offset)
            digits = x.unflatten(0, (-1, rest)).transpose(0, 1)
            blocks = roots(rest, radix, size, signal)[:, :, None] * matrix[:, : digits.shape[1]]
            x, size = torch.bmm(blocks, digits).flatten(1), rest
        return x.view(-1, *signal.shape[1:])

    def extra_repr(self) -> str:
        return f"radices={self.radices}"


def radices_for(least: int) -> list[int]:
    """Stages of radix 16, then the smallest stage that brings their product to `least`."""
    return [least] if least <= RADIX else [RADIX, *radices_for(math.ceil(least / RADIX))]


def roots(rows: int, columns: int, order: int, like: Tensor) -> Tensor:
    """exp(−2πi · row · column / order), in the precision and on the device of `like`."""
    row, column = (torch.arange(count, device=like.device) for count in (rows, columns))
    angles = (row[:, None] * column % order).to(like.dtype) * (-2 * math.pi / order)
    return torch.complex(angles.cos(), angles.sin())
