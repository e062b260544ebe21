"""Ways to run one long convolution: ours, and the rivals'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from lswm_kernels import fft_conv
from lswm_kernels.accuracy import relative_error
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.conv import backends

# Channels are independent, so a method takes as many as fit and its time is scaled to the rest.
_OUR_BYTES_PER_VALUE, _RIVAL_BYTES_PER_VALUE = 96, 512
_CHANNEL_STEP = 16  # FlashFFTConv needs a multiple
_CHECKED_CHANNELS = 2

Convolution = Callable[..., Tensor]  # (u, kernel, circular, *gates) -> y


@dataclass(frozen=True)
class Shape:
    batch: int
    channels: int
    length: int
    dtype: torch.dtype
    gated: bool = True
    circular: bool = False
    taps: int | None = None  # the length, if None

    def __str__(self) -> str:
        kind = ["gated" if self.gated else "ungated", "circular" if self.circular else "causal"]
        sizes = {"B": self.batch, "H": self.channels, "L": self.length, "K": self.taps}
        named = [f"{name} = {size}" for name, size in sizes.items() if size]
        return ", ".join([" ".join([*kind, str(self.dtype).removeprefix("torch.")]), *named])

    def channels_that_fit(self, device: torch.device, bytes_per_value: int) -> int:
        if device.type != "cuda":
            return self.channels
        values = torch.cuda.get_device_properties(device).total_memory // bytes_per_value
        steps = values // (self.batch * self.length * _CHANNEL_STEP)
        return min(self.channels, max(1, steps) * _CHANNEL_STEP)


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    u: Tensor
    kernel: Tensor
    gates: tuple[Tensor, ...]
    dy: Tensor

    @classmethod
    def random(cls, shape: Shape, device: torch.device) -> "Inputs":
        channels, taps = (
            shape.channels_that_fit(device, _OUR_BYTES_PER_VALUE),
            shape.taps or shape.length,
        )
        u, dy, *gates = (
            torch.randn(shape.batch, channels, shape.length, device=device, dtype=shape.dtype)
            for _ in range(4 if shape.gated else 2)
        )
        kernel_dtype = torch.promote_types(shape.dtype, torch.float32)
        kernel = torch.randn(channels, taps, device=device, dtype=kernel_dtype) / taps**0.5
        return cls(shape, u, kernel, tuple(gates), dy)

    @property
    def share(self) -> float:
        return len(self.kernel) / self.shape.channels

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        u, kernel, dy, *gates = map(change, (self.u, self.kernel, self.dy, *self.gates))
        return replace(self, u=u, kernel=kernel, gates=tuple(gates), dy=dy)

    def results(self, convolve: Convolution, backward: bool) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(backward) for x in (self.u, self.kernel, *self.gates)]
        y = convolve(*leaves[:2], self.shape.circular, *leaves[2:])
        return [y.detach(), *(torch.autograd.grad(y, leaves, self.dy) if backward else ())]

    def method(self, convolve: Convolution, backward: bool, note: str = "") -> Method:
        """Its error is the worst of y and the gradients against float64, over a few channels."""
        results = [_first(_CHECKED_CHANNELS, x) for x in self.results(convolve, backward)]
        wide = self.map(lambda x: _first(_CHECKED_CHANNELS, x).double())
        exact = wide.results(partial(_fft_conv, backend="reference"), backward)
        error = max(map(relative_error, results, exact))
        return Method(lambda: self.results(convolve, backward), error, share=self.share, note=note)


def _first(channels: int, x: Tensor) -> Tensor:
    return x[..., :channels, :]


def _for_rival(inputs: Inputs) -> Inputs:
    channels = inputs.shape.channels_that_fit(inputs.u.device, _RIVAL_BYTES_PER_VALUE)
    return inputs.map(lambda x: _first(channels, x).contiguous())


def _fft_conv(
    u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor, backend: str | None = None
) -> Tensor:
    pre_gate, post_gate = gates or (None, None)
    return fft_conv(
        u, kernel, pre_gate=pre_gate, post_gate=post_gate, circular=circular, backend=backend
    )


def beside_rivals(
    inputs: Inputs, backward: bool, compiled: bool, backend: str | None = None
) -> Case:
    """`compiled` adds the baseline that torch.compile must build first."""
    methods: dict[str, Callable[[], Method]] = {
        "fft_conv": partial(ours, inputs, backward, backend),
        "rfft": partial(rfft, inputs, backward),
    }
    if inputs.u.is_cuda and inputs.u.element_size() == 2:
        methods["FlashFFTConv"] = partial(flash_fft_conv, inputs, backward)
    if inputs.u.is_cuda and not inputs.shape.circular:
        methods["cuDNN"] = partial(cudnn, inputs, backward)
    if compiled:
        methods["rfft, compiled"] = partial(rfft, inputs, backward, compiled=True)
    return Case(f"{inputs.shape}, {'forward + backward' if backward else 'forward'}", methods)


def chosen_backend(inputs: Inputs, backend: str | None = None) -> str:
    return backends.choose(backend, inputs.u.device, inputs.u.dtype, inputs.shape.length)


def ours(inputs: Inputs, backward: bool, backend: str | None = None) -> Method:
    convolve = partial(_fft_conv, backend=backend)
    method = inputs.method(convolve, backward, chosen_backend(inputs, backend))
    # Rounding to 16 bits costs a fifth of eps on average, and up to a half in a small result.
    return replace(method, limit=max(2e-6, torch.finfo(inputs.u.dtype).eps / 2))


def _gated(convolve: Callable[[Tensor], Tensor], u: Tensor, *gates: Tensor) -> Tensor:
    return convolve(u * gates[0]) * gates[1] if gates else convolve(u)


def _rfft(u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor) -> Tensor:
    length = u.shape[2]
    size = length if circular else 2 * length

    def convolve(z: Tensor) -> Tensor:
        # Scaling the kernel's spectrum spares the inverse a pass over the rows.
        product = torch.fft.rfft(z.to(kernel.dtype), size) * torch.fft.rfft(
            kernel, size, norm="forward"
        )
        return torch.fft.irfft(product, size, norm="forward")[..., :length].to(z.dtype)

    return _gated(convolve, u, *gates)


@cache
def _compiled_rfft() -> Convolution:
    return torch.compile(_rfft, fullgraph=True)


def rfft(inputs: Inputs, backward: bool, compiled: bool = False) -> Method:
    return _for_rival(inputs).method(_compiled_rfft() if compiled else _rfft, backward)


def flash_fft_conv(inputs: Inputs, backward: bool) -> Method:
    from flashfftconv import FlashFFTConv

    shape = inputs.shape
    size = shape.length if shape.circular else 2 * shape.length
    module = FlashFFTConv(size, dtype=shape.dtype).to(inputs.u.device)
    return _for_rival(inputs).method(
        lambda u, kernel, circular, *gates: module(u, kernel, *gates), backward
    )


def cudnn(inputs: Inputs, backward: bool) -> Method:
    from cudnn.ops import fft_causal_conv1d

    def convolve(u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor) -> Tensor:
        return _gated(lambda z: fft_causal_conv1d(z, kernel.to(z.dtype)), u, *gates)

    note = "gates in PyTorch" if inputs.gates else ""
    return _for_rival(inputs).method(convolve, backward, note)
