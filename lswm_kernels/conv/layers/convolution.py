"""One learned convolution: its kernels, its skip, and the call to `fft_conv`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels._core.compat import assert_on_device
from lswm_kernels._core.stretches import Stretches
from lswm_kernels._core.tensors import cast, widened
from lswm_kernels.conv.functional import fft_conv
from lswm_kernels.conv.integrations.time_split import over_time
from lswm_kernels.conv.layers.butterfly import Butterfly
from lswm_kernels.conv.layers.cache import FOREIGN_CACHE
from lswm_kernels.conv.layers.kernels import FORMS
from lswm_kernels.conv.layers.options import ConvOptions
from lswm_kernels.conv.layers.resampling import resample
from lswm_kernels.conv.reference import ACTIVATIONS, for_each_channel
from lswm_kernels.conv.stream import Stream, gated


class Run:
    """How one call of a layer runs its convolutions.

    `before` is None in `forward`, empty when a sequence starts, and otherwise a cache's streams.
    Each convolution in turn takes its own from there, and adds its next one to `after`.
    `doubts_cache` says that the layer could not compare its weights with those that made `before`.
    """

    def __init__(
        self,
        backend: str | None,
        rate: float,
        lengths: Tensor | None,
        resets: Tensor | None = None,
        before: tuple[Stream, ...] | None = None,
        doubts_cache: bool = False,
    ) -> None:
        self.backend, self.rate, self.lengths, self.resets = backend, rate, lengths, resets
        self.before, self.doubts_cache = before, doubts_cache
        self.after: list[Stream] = []
        self.stretches: Stretches | None = None  # if the rows are one process's stretch of time


class Convolution(nn.Module):
    """post_gate · activation(K ∗ z + skip · z) with z = u · pre_gate, on rows [B, H, L].

    H may be any multiple of `filters`; neighbouring channels then share a kernel and a skip.
    """

    def __init__(self, filters: int, options: ConvOptions, skip_std: float, **factory: Any) -> None:
        super().__init__()
        self.skip_std = skip_std
        form = FORMS[options.kernel]
        self.skip = nn.Parameter(torch.empty(filters, **factory))
        self.kernel = form(filters, options, **factory)
        self.reverse_kernel = form(filters, options, **factory) if options.bidirectional else None
        self.butterfly = Butterfly(options.max_len, **factory) if options.butterfly else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.skip, std=self.skip_std)

    def taps(self, rate: float = 1.0, reach: int | None = None) -> tuple[Tensor, Tensor | None]:
        """`fft_conv`'s kernel and reverse kernel: regularised, and resampled for `rate`."""
        reach = reach if rate == 1 else None
        kernel = self.kernel(reach)
        reverse_kernel = None if self.reverse_kernel is None else self.reverse_kernel(reach)
        return (kernel, reverse_kernel) if rate == 1 else resample(kernel, reverse_kernel, rate)

    def forward(
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
        *,
        run: Run,
        activation: str | None = None,
    ) -> Tensor:
        def finished(y: Tensor) -> Tensor:
            return cast(gated(ACTIVATIONS[activation](y), post_gate), u.dtype)

        if run.before:
            return finished(self._continued(u, pre_gate, run))
        if self.butterfly is not None:
            z, (kernel, reverse_kernel) = gated(widened(u), pre_gate), self.taps()
            y = self.butterfly(z, kernel, reverse_kernel, run.resets)
            return finished(y + for_each_channel(self.skip, u.shape[1])[:, None] * z)
        generates, skip = run.before is not None, widened(self.skip)
        convolve: Any = fft_conv if run.stretches is None else partial(over_time, run.stretches)
        length = u.shape[2] if run.stretches is None else run.stretches.length
        kernel, reverse_kernel = self.taps(run.rate, None if generates else length)
        if generates:
            z = gated(widened(u), pre_gate)
            run.after.append(Stream.after(z, run.lengths, kernel, skip.clone(), run.backend))
        return convolve(
            u,
            kernel,
            skip,
            pre_gate=pre_gate,
            post_gate=post_gate,
            reverse_kernel=reverse_kernel,
            activation=activation,
            resets=run.resets,
            channel_major=True,
            backend=run.backend,
        )

    def _continued(self, u: Tensor, pre_gate: Tensor | None, run: Run) -> Tensor:
        assert run.before
        stream = run.before[len(run.after)]
        if run.doubts_cache:
            self._check_skip(stream, u)
        y, stream = stream.extend(gated(widened(u), pre_gate), run.lengths, run.backend)
        run.after.append(stream)
        return y

    def _check_skip(self, stream: Stream, u: Tensor) -> None:
        """Offloaded and sharded weights can be read only here, and the skip is the one at hand."""
        skip, stored = widened(self.skip), stream.skip
        assert stored is not None
        ours = (u.shape[:2], skip.shape, skip.dtype, skip.device)
        if ours != (stream.due.shape[1:3], stored.shape, stored.dtype, stored.device):
            raise ValueError(FOREIGN_CACHE)
        # A cache from release 0.1 has its skip only as a rounded difference.
        agrees = torch.isclose(skip, stored, 0, 1e-6, equal_nan=True).all()
        if not skip.is_cpu:
            assert_on_device(agrees, FOREIGN_CACHE)
        elif not agrees:
            raise ValueError(FOREIGN_CACHE)
