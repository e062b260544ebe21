"""A small case for each family of kernels, reached through the public calls by its shape."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lswm_kernels import LSWM, ConvDecoder, fft_conv, lswm
from lswm_kernels._core.lengths import padding_mask
from lswm_kernels.conv import backends as conv_backends
from lswm_kernels.recurrence import backends as recurrence_backends
from lswm_kernels.recurrence import functional
from lswm_kernels.recurrence.reference import control_of

FP32, BF16, FP16 = EVERY_DTYPE = torch.float32, torch.bfloat16, torch.float16
WRONG = 3  # the status of a process that has printed a bad verdict; Python's own errors give 1


class Recurrence(NamedTuple):
    """With `options`, it has two heads, lengths, resets and clipping, so every mask matters."""

    width: int
    rows: int = 3
    steps: int = 7
    options: bool = True
    as_layer: bool = False  # instead with a layer's scales, and the second head in reverse

    def __str__(self) -> str:
        extras = ", as LSWM" if self.as_layer else ", options" * self.options
        return f"width {self.width}, B = {self.rows}{extras}"

    def inputs(self, randn: Callable[..., Tensor]) -> list[Tensor]:
        # Larger than the published init, under which h is so small that faults would hide.
        heads, width = 1 + self.options, self.width
        x = randn(self.rows, self.steps, heads * width)
        return [x, randn(heads, 6, width, width) / width**0.5, randn(heads, 6, width) / 2]

    def run(self, backend: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not self.options:
            return lswm(x, weight, bias, backend=backend)[0]
        lengths = [(self.steps - 3 * row) % (self.steps + 1) for row in range(self.rows)]
        if self.as_layer:
            ends, scales = torch.tensor(lengths, device=x.device), x.new_tensor([1.5, 0.75, 2])
            control = control_of(padding_mask(ends, self.steps), None)
            inputs = functional.Inputs(x, weight, bias, None, control, scales[:2], scales[2])
            options = functional.Options(backend, False, False, None)
            return functional.run(inputs, options, functional.Reversal(ends, half=True))[0]
        resets = torch.eye(self.rows, self.steps, dtype=torch.bool, device=x.device)
        call = partial(lswm, lengths=lengths, resets=resets, grad_clip=1.0, backend=backend)
        return call(x, weight, bias)[0]

    def unsupported(self, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
        return recurrence_backends.BACKENDS[backend].unsupported(device, dtype, self.width)


class Convolution(NamedTuple):
    """With both gates and a skip."""

    length: int
    taps: int
    # "circular" also has a reverse kernel; "silu" and "packed" a bias; "packed" is channel-last.
    variant: Literal["", "circular", "documents", "silu", "packed"] = ""
    channels: int = 2

    def __str__(self) -> str:
        return f"L = {self.length}, K = {self.taps}, {self.variant}".removesuffix(", ")

    def inputs(self, randn: Callable[..., Tensor]) -> list[Tensor]:
        rows = randn(3, 3, self.channels, self.length)
        kernels = randn(1 + (self.variant == "circular"), self.channels, self.taps) / self.taps**0.5
        return [*rows, randn(self.channels), *kernels]

    def run(self, backend: str, *inputs: Tensor) -> Tensor:
        u, pre_gate, post_gate, skip, kernel, *reverse = inputs
        u = u.mT.contiguous().mT if self.variant == "packed" else u
        call = partial(fft_conv, u, kernel, skip, pre_gate=pre_gate, post_gate=post_gate)
        if self.variant in ("silu", "packed"):
            call = partial(call, bias=skip, activation="silu")
        if self.variant in ("documents", "packed"):
            periods = torch.tensor([[37], [101], [self.length]])
            return call(resets=torch.arange(self.length) % periods == 0, backend=backend)
        if self.variant == "circular":
            return call(reverse_kernel=reverse[0], circular=True, backend=backend)
        return call(backend=backend)

    def unsupported(self, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
        return conv_backends.BACKENDS[backend].unsupported(device, dtype, self.length)


class RecurrenceSteps(Recurrence):
    """A decoder's steps, in which the rows take turns to stand still. They have no gradients."""

    def __str__(self) -> str:
        return f"decoder, width {self.width}, B = {self.rows}"

    def run(self, backend: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer = LSWM(x.shape[2], heads=len(weight), backend=backend).to(x)
        layer.cells[0].weight, layer.cells[0].bias = map(torch.nn.Parameter, (weight, bias))
        decoder = layer.decoder(self.rows)
        active = ~torch.eye(self.steps, self.rows, dtype=torch.bool, device=x.device)
        return torch.stack(list(map(decoder, x.unbind(1), active)))


class ConvolutionSteps(Convolution):
    """A decoder's steps across a whole, a half and three quarters of `length`, where tiles run."""

    def __str__(self) -> str:
        return f"decoder, K = {self.taps}"

    def run(self, backend: str, *inputs: Tensor) -> Tensor:
        u, _, _, skip, kernel = inputs
        decoder = ConvDecoder(kernel, skip, slots=len(u), backend="torch")
        decoder.prefill(u.mT, [self.length * quarters // 4 - 2 for quarters in (4, 2, 3)])
        decoder.backend = backend
        return torch.stack([decoder(u[..., t]) for t in range(40)])


class Family(NamedTuple):
    backend: str
    kind: str  # of device
    name: str  # of the kernels that the case takes on an H100; a smaller GPU may take others
    case: Recurrence | Convolution
    dtypes: tuple[torch.dtype, ...] = EVERY_DTYPE

    @property
    def operator(self) -> str:
        return "lswm" if isinstance(self.case, Recurrence) else "fft_conv"

    @property
    def placement(self) -> str:
        return f"{self.operator:<9}{self.backend:<7}on {self.kind:<5}"

    @property
    def label(self) -> str:
        """The start of each of its lines."""
        return f"{self.placement} {self.case!s:<29}"

    @property
    def fp32_limits(self) -> tuple[float, float]:
        """Of the output's relative error, and of the gradients'."""
        return (1e-5, 1e-4) if isinstance(self.case, Recurrence) else (2e-6, 2e-6)

    def inputs(self) -> list[Tensor]:
        return self.case.inputs(partial(torch.randn, generator=torch.Generator().manual_seed(0)))

    def unsupported(self, device: torch.device) -> str | None:
        reasons = (self.case.unsupported(self.backend, device, dtype) for dtype in self.dtypes)
        return next(filter(None, reasons), None)


_PLAIN_RECURRENCE = Recurrence(128, steps=48, options=False)
_PLAIN_CONVOLUTION = Convolution(1000, 1000, channels=8)
FAMILIES = (
    Family("cpu", "cpu", "plain", _PLAIN_RECURRENCE),
    Family("cuda", "cuda", "plain", _PLAIN_RECURRENCE),
    Family("cuda", "cuda", "block", Recurrence(23), (FP32, BF16)),
    Family("cuda", "cuda", "layer", Recurrence(24, as_layer=True), (FP32, BF16)),
    Family("cuda", "cuda", "full-block", Recurrence(125, rows=141), (BF16,)),
    Family("cuda", "cuda", "cluster-of-2", Recurrence(125), (FP32,)),
    Family("cuda", "cuda", "cluster-of-4", Recurrence(250), (FP32, BF16)),
    Family("cuda", "cuda", "eight-seats", Recurrence(250, rows=80, steps=4), (BF16,)),
    Family("cuda", "cuda", "cluster-of-12", Recurrence(380), (BF16,)),
    Family("cuda", "cuda", "cluster-of-16", Recurrence(500), (BF16, FP16)),
    Family("cuda", "cuda", "grid", Recurrence(515), (BF16, FP16)),
    Family("cuda", "cuda", "grid-in-fp32", Recurrence(300), (FP32,)),
    Family("cuda", "cuda", "turns", Recurrence(515, rows=75, steps=4), (BF16,)),
    Family("cuda", "cuda", "decoder", RecurrenceSteps(23), (FP32, BF16)),
    Family("cuda", "cuda", "decoder-of-many", RecurrenceSteps(140, rows=19), (FP32, BF16)),
    Family("triton", "cuda", "plain", _PLAIN_RECURRENCE),
    Family("triton", "cuda", "alone", Recurrence(23), (FP32, BF16)),
    Family("triton", "cuda", "split", Recurrence(250), (BF16, FP16)),
    Family("triton", "cuda", "streamed", Recurrence(515), (FP32, BF16)),
    Family("cpu", "cpu", "plain", _PLAIN_CONVOLUTION),
    Family("torch", "cpu", "plain", _PLAIN_CONVOLUTION),
    Family("cuda", "cuda", "plain", _PLAIN_CONVOLUTION),
    Family("cuda", "cuda", "short", Convolution(61, 61), (BF16,)),
    Family("cuda", "cuda", "longest-on-chip", Convolution(8192, 8192), (BF16,)),
    Family("cuda", "cuda", "windows", Convolution(40_001, 5), (BF16,)),
    Family("cuda", "cuda", "three-pass", Convolution(40_001, 40_001), (FP32, BF16)),
    Family("cuda", "cuda", "halves", Convolution(20_000, 20_000, "silu"), (BF16,)),
    Family("cuda", "cuda", "direct", Convolution(1000, 4, "silu", channels=64), (FP32, BF16)),
    Family("cuda", "cuda", "direct-packed", Convolution(999, 7, "packed", channels=64), (BF16,)),
    Family("cuda", "cuda", "long-documents", Convolution(16_385, 300, "documents"), (BF16,)),
    Family("cuda", "cuda", "circular", Convolution(300, 140, "circular"), (BF16,)),
    Family("cuda", "cuda", "documents", Convolution(300, 300, "documents"), (BF16,)),
    Family("cuda", "cuda", "decoder", ConvolutionSteps(16_384, 16_384), (FP32, BF16)),
    Family("torch", "cuda", "plain", _PLAIN_CONVOLUTION),
)
