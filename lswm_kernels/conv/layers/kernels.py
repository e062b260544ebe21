"""Learned kernels: modules that turn their parameters into regularised taps [H, K]."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, dropout, linear, pad

from lswm_kernels._core.tensors import assign, widened, without_autocast
from lswm_kernels.conv.layers.options import ConvOptions
from lswm_kernels.conv.layers.squash import Squashes


class Kernel(Squashes):
    """Smooth, then Squash, then dropout, over the taps that a subclass provides."""

    def __init__(self, channels: int, options: ConvOptions, **factory: Any) -> None:
        super().__init__(options, **factory)
        self.channels = channels

    def forward(self, reach: int | None = None) -> Tensor:
        """The taps, in fp32 or fp64. Those from `reach` on may be left out."""
        options = self.options
        whole = reach is None or options.smooth is not None
        taps = self.raw_taps(options.max_len if whole else min(reach or 1, options.max_len))
        return dropout(self.regularized(taps), options.kernel_dropout, self.training)

    def regularized(self, taps: Tensor) -> Tensor:
        if self.options.smooth is not None:
            taps = SMOOTHERS[self.options.smooth](taps)
        return self.squashed(taps)

    def raw_taps(self, count: int) -> Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.options.max_len}"


class DirectKernel(Kernel):
    """Every tap is a parameter (Fu et al., arXiv 2302.06646)."""

    def __init__(self, channels: int, options: ConvOptions, **factory: Any) -> None:
        super().__init__(channels, options, **factory)
        self.weight = nn.Parameter(torch.empty(channels, options.max_len, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_constants()
        channels, length = self.weight.shape
        # Not the default dtype: that may be one of 16 bits, in which positions overflow.
        factory: dict[str, Any] = {"device": self.weight.device, "dtype": torch.float32}
        taps = torch.randn(channels, length, **factory)
        if self.options.init == "geometric":
            decay = (channels / 2) ** (torch.arange(channels, **factory) / channels)
            taps *= 0.02 * torch.exp(-decay[:, None] * torch.arange(length, **factory) / length)
        else:
            taps *= 0.002
        assign(self.weight, taps)
        if self.options.squash and not taps.is_meta and not self.regularized(taps).any():
            warnings.warn(
                f"squash={self.options.squash} zeroes every initial tap, and a zeroed tap gets no "
                "gradient: this kernel will never learn. Lower squash.",
                stacklevel=2,
            )

    def raw_taps(self, count: int) -> Tensor:
        # A slice would tie an exported model to lengths on one side of max_len.
        whole = torch.compiler.is_exporting() or count == self.options.max_len
        return widened(self.weight if whole else self.weight[:, :count])


class ImplicitKernel(Kernel):
    """A small sine network of the position, under a learned decay, after Hyena (Poli et al.).

    The network reads log(1 + j), so it tells the first taps apart however long the kernel is, and
    tap j does not depend on `max_len`. The regularisers act on its output, before the window.
    """

    WIDTH = 64
    TOP_FREQUENCY = 8.0  # radians for each e-fold of the position: near a full turn from tap 0 to 1

    def __init__(self, channels: int, options: ConvOptions, **factory: Any) -> None:
        super().__init__(channels, options, **factory)
        # Plain parameters, as the network runs in fp32 even when they are stored in 16 bits.
        self.frequency = nn.Parameter(torch.empty(self.WIDTH, **factory))
        self.phase = nn.Parameter(torch.empty(self.WIDTH, **factory))
        self.hidden_weight = nn.Parameter(torch.empty(self.WIDTH, self.WIDTH, **factory))
        self.hidden_bias = nn.Parameter(torch.empty(self.WIDTH, **factory))
        self.output_weight = nn.Parameter(torch.empty(channels, self.WIDTH, **factory))
        self.log_decay = nn.Parameter(torch.empty(channels, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_constants()
        nn.init.uniform_(self.frequency, 0, self.TOP_FREQUENCY)
        for phase in (self.phase, self.hidden_bias):
            nn.init.uniform_(phase, -math.pi, math.pi)
        unit_gain = math.sqrt(2 / self.WIDTH)  # a sine's variance is 1/2
        nn.init.normal_(self.hidden_weight, std=unit_gain)
        nn.init.normal_(self.output_weight, std=0.1 * unit_gain)
        # Channels reach from max_len down to its square root, or all to max_len.
        slowest = -math.log(self.options.max_len)
        fastest = slowest / 2 if self.options.init == "geometric" else slowest
        assign(self.log_decay, torch.linspace(slowest, fastest, self.channels, device="cpu"))

    def forward(self, reach: int | None = None) -> Tensor:
        taps = super().forward(reach)
        decay, positions = widened(self.log_decay).exp()[:, None], self.positions(taps.shape[1])
        # 1 / (1 + j) gives each octave of delay the same weight: near taps can be sharp, while the
        # many far ones cannot add up to a large gain.
        return taps * torch.exp(-decay * positions) / (1 + positions)

    def raw_taps(self, count: int) -> Tensor:
        with without_autocast(self.phase):
            clock = self.positions(count).log1p()[:, None]
            features = torch.sin(clock * self.frequency + self.phase)
            hidden = linear(features, widened(self.hidden_weight), widened(self.hidden_bias)).sin()
            return widened(self.output_weight) @ hidden.T

    def positions(self, count: int) -> Tensor:
        return torch.arange(count, dtype=widened(self.phase).dtype, device=self.phase.device)


FORMS: dict[str, type[DirectKernel | ImplicitKernel]] = {
    "direct": DirectKernel,
    "implicit": ImplicitKernel,
}


RADIUS = 3
WIDTH = 2 * RADIUS + 1


def smooth_in_time(taps: Tensor) -> Tensor:
    """A moving average, with zeros beyond both ends."""
    return avg_pool1d(pad(taps, (RADIUS, RADIUS)), WIDTH, stride=1)


def smooth_in_frequency(taps: Tensor) -> Tensor:
    """The one-sided spectrum convolved with exp(−d²/2), with zeros beyond both ends."""
    spectrum = torch.view_as_real(torch.fft.rfft(taps))
    bins = spectrum.shape[1]
    padded = pad(spectrum, (0, 0, RADIUS, RADIUS))
    terms = [math.exp(-((d - RADIUS) ** 2) / 2) * padded[:, d : d + bins] for d in range(WIDTH)]
    return torch.fft.irfft(torch.view_as_complex(torch.stack(terms).sum(0)), taps.shape[1])


SMOOTHERS: dict[str, Callable[[Tensor], Tensor]] = {
    "time": smooth_in_time,
    "frequency": smooth_in_frequency,
}
