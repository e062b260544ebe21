"""A decoder's taps, in the forms that a step reads. They are the same for every device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.reference import for_each_channel
from lswm_kernels.conv.stream import CHUNK, span_of

_DIRECT_TAPS = 128  # the CPU reads this many for the tiles that are too small for its FFT


class Filters(NamedTuple):
    """All contiguous, in fp32 or fp64."""

    first_taps: Tensor  # [CHUNK, H], with the skip added to tap 0
    taps: Tensor  # [G, K], and then zeros if K is small
    spectra: Tensor  # [G, 2 · span, 2]: points U to 2U − 1 are the spectrum for a tile of size U

    @classmethod
    def of(cls, taps: Tensor, skip: Tensor | None, channels: int) -> "Filters":
        first_taps = for_each_channel(_first(taps, CHUNK), channels).T.contiguous()
        if skip is not None:
            first_taps[0] += for_each_channel(skip, channels)
        spectra = taps.new_zeros(len(taps), 2 * span_of(taps), 2)
        size = CHUNK
        while size < spectra.shape[1]:
            spectra[:, size : 2 * size] = _spectrum(_first(taps, 2 * size))
            size *= 2
        return cls(first_taps, _first(taps, max(taps.shape[1], _DIRECT_TAPS)), spectra)


def _first(taps: Tensor, count: int) -> Tensor:
    """A contiguous copy, with zeros past the kernel's end."""
    kept = taps[:, :count]
    return pad(kept, (0, count - kept.shape[1])).contiguous()


def _spectrum(taps: Tensor) -> Tensor:
    """[G, 2U] -> [G, U, 2], for the right-angle transform of csrc/cuda/conv/fft.cuh.

    That evaluates a polynomial at the roots of X^U = i, in bit-reversed order. A tile's outputs are
    the second half of its convolution, and a factor of −i moves them to the real parts. The
    spectrum also carries the 1 / U that the inverse transform leaves out.
    """
    size = taps.shape[1] // 2
    with torch.device("cpu"):
        angles = torch.arange(size, dtype=torch.float64) * (math.pi / 2 / size)
        twist = torch.polar(torch.ones_like(angles), angles).to(taps.dtype.to_complex())
        order = torch.zeros(1, dtype=torch.int64)
    while len(order) < size:
        order = torch.cat([2 * order, 2 * order + 1])
    points = torch.complex(taps[:, size:], -taps[:, :size]) * upload(twist, taps.device)
    return torch.view_as_real(torch.fft.ifft(points))[:, upload(order, taps.device)]
