"""Ways to run one long convolution: ours, and the rivals'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lswm_kernels import fft_conv
from lswm_kernels._core.tensors import cast, relative_error
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.conv import backends
from lswm_kernels.conv.reference import ACTIVATIONS

# Channels are independent, so a method takes as many as fit and its time is scaled to the rest.
_OUR_BYTES_PER_VALUE, _RIVAL_BYTES_PER_VALUE = 96, 512
_CHANNEL_STEP = 16  # FlashFFTConv needs a multiple
_CHECKED_FILTERS = 2
_FEW_TAPS = 32  # up to here, the rival is a direct convolution
_CAUSAL_CONV1D_TAPS, _SUBQUADRATIC_DIRECT_TAPS = range(2, 5), range(2, 257)

Convolution = Callable[..., Tensor]  # (u, kernel, circular, *gates, **bias_and_activation) -> y


@dataclass(frozen=True)
class Shape:
    batch: int
    channels: int
    length: int
    dtype: torch.dtype
    gated: bool = True
    circular: bool = False
    taps: int | None = None  # the length, if None
    sharers: int = 1  # channels that use each filter
    documents: tuple[int, int] | None = None  # rows are packed with documents of these lengths
    activation: str | None = None  # it comes with a bias
    channel_last: bool = False  # of u and the gates

    def __str__(self) -> str:
        kind = ["gated" if self.gated else "ungated", "circular" if self.circular else "causal"]
        sizes = {"B": self.batch, "H": self.channels, "L": self.length, "K": self.taps}
        sizes["G"] = self.channels // self.sharers if self.sharers > 1 else None
        named = [f"{name} = {size}" for name, size in sizes.items() if size]
        if self.activation:
            named.append(f"bias and {self.activation}")
        if self.channel_last:
            named.append("channels-last")
        if self.documents:
            named.append("documents of {} to {}".format(*self.documents))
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
    biases: tuple[Tensor, ...] = ()  # one, or none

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
        if shape.channel_last:
            u, *gates = (x.mT.contiguous().mT for x in (u, *gates))
        kernel_dtype = torch.promote_types(shape.dtype, torch.float32)
        kernel = torch.randn(channels // shape.sharers, taps, device=device, dtype=kernel_dtype)
        biases = (kernel.new_empty(channels).normal_(),) if shape.activation else ()
        return cls(shape, u, kernel / taps**0.5, tuple(gates), dy, biases)

    @property
    def share(self) -> float:
        return self.u.shape[1] / self.shape.channels

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        u, kernel, dy, *gates = map(change, (self.u, self.kernel, self.dy, *self.gates))
        return Inputs(self.shape, u, kernel, tuple(gates), dy, tuple(map(change, self.biases)))

    def first(self, x: Tensor, filters: int) -> Tensor:
        """The part of rows, taps or biases that belongs to the first filters."""
        if x.ndim == 2:
            return x[:filters]
        return x.narrow(x.ndim // 2, 0, min(filters * self.shape.sharers, x.shape[x.ndim // 2]))

    def results(self, convolve: Convolution, backward: bool) -> list[Tensor]:
        operands = self.u, self.kernel, *self.gates, *self.biases
        u, kernel, *others = leaves = [x.detach().requires_grad_(backward) for x in operands]
        epilogue = (
            {"bias": others.pop(), "activation": self.shape.activation} if self.biases else {}
        )
        y = convolve(u, kernel, self.shape.circular, *others, **epilogue)
        return [y.detach(), *(torch.autograd.grad(y, leaves, self.dy) if backward else ())]

    def method(
        self, convolve: Convolution, backward: bool, note: str = "", resets: Tensor | None = None
    ) -> Method:
        """Its error is the worst of y and the gradients against float64, over a few filters."""
        y, *gradients = self.results(convolve, backward)
        results = [self.first(x, _CHECKED_FILTERS) for x in (y, *gradients)]
        wide = self.map(lambda x: self.first(x, _CHECKED_FILTERS).double())
        exact = wide.results(partial(_fft_conv, resets=resets, backend="reference"), backward)
        error = max(map(relative_error, results, exact))
        timed = self
        if self.shape.channel_last:  # as in a model, dy lies as this method's y does
            timed = replace(self, dy=torch.empty_like(y).copy_(self.dy))
        return Method(lambda: timed.results(convolve, backward), error, share=self.share, note=note)


def _for_rival(inputs: Inputs) -> Inputs:
    channels = inputs.shape.channels_that_fit(inputs.u.device, _RIVAL_BYTES_PER_VALUE)
    if channels == inputs.u.shape[1]:
        return inputs
    return inputs.map(lambda x: inputs.first(x, channels // inputs.shape.sharers).clone())


def _resets(shape: Shape) -> Tensor | None:
    if shape.documents is None:
        return None
    (shortest, longest), generator = shape.documents, torch.Generator().manual_seed(0)
    size = shape.batch, shape.length // shortest
    starts = torch.randint(shortest, longest + 1, size, generator=generator).cumsum(1)
    resets = torch.zeros(shape.batch, shape.length + 1, dtype=torch.bool)
    return resets.scatter_(1, starts.clamp(max=shape.length), True)[:, :-1].contiguous()


def _fft_conv(u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor, **options: Any) -> Tensor:
    pre_gate, post_gate = gates or (None, None)
    return fft_conv(u, kernel, pre_gate=pre_gate, post_gate=post_gate, circular=circular, **options)


def beside_rivals(
    inputs: Inputs, backward: bool, compiled: bool, backend: str | None = None
) -> Case:
    """`compiled` adds the baseline that torch.compile must build first."""
    shape = inputs.shape
    methods: dict[str, Callable[[], Method]] = {
        "fft_conv": partial(ours, inputs, backward, backend)
    }
    case = Case(case_name(shape, backward), methods)
    if shape.documents:  # no rival takes them
        unbroken = replace(inputs, shape=replace(shape, documents=None))
        methods["fft_conv, unbroken rows"] = partial(ours, unbroken, backward, backend)
        return replace(case, ours=2)
    if inputs.kernel.shape[1] <= _FEW_TAPS and not shape.circular and shape.sharers == 1:
        methods["conv1d"] = partial(conv1d, inputs, backward)
    methods["rfft"] = partial(rfft, inputs, backward)
    if inputs.u.is_cuda and not shape.circular and shape.sharers == 1:
        if inputs.kernel.shape[1] in _CAUSAL_CONV1D_TAPS:
            methods["causal-conv1d"] = partial(causal_conv1d, inputs, backward)
        methods["subquadratic-ops"] = partial(subquadratic_ops, inputs, backward)
        methods["cuDNN"] = partial(cudnn, inputs, backward)
    if (
        inputs.u.is_cuda
        and inputs.u.element_size() == 2
        and shape.sharers == 1
        and not shape.activation
    ):
        methods["FlashFFTConv"] = partial(flash_fft_conv, inputs, backward)
    if compiled:
        methods["rfft, compiled"] = partial(rfft, inputs, backward, compiled=True)
    return case


def case_name(shape: Shape, backward: bool) -> str:
    return f"{shape}, {'forward + backward' if backward else 'forward'}"


def chosen_backend(inputs: Inputs, backend: str | None = None) -> str:
    return backends.choose(backend, inputs.u.device, inputs.u.dtype, inputs.shape.length)


def ours(inputs: Inputs, backward: bool, backend: str | None = None) -> Method:
    resets = _resets(inputs.shape)
    convolve = partial(_fft_conv, resets=resets, backend=backend)
    method = inputs.method(convolve, backward, chosen_backend(inputs, backend), resets)
    # Rounding to 16 bits costs a fifth of eps on average, and up to a half in a small result.
    return replace(method, limit=max(2e-6, torch.finfo(inputs.u.dtype).eps / 2))


def _gated(
    convolve: Callable[[Tensor], Tensor],
    u: Tensor,
    *gates: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Does in PyTorch whatever a rival's `convolve` does not."""
    y = convolve(u * gates[0] if gates else u)
    y = ACTIVATIONS[activation](y if bias is None else y + bias[:, None].to(y.dtype))
    return y * gates[1] if gates else y


def _rfft(u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor, **epilogue: Any) -> Tensor:
    length = u.shape[2]
    size = length if circular else 2 * length

    def convolve(z: Tensor) -> Tensor:
        # Scaling the kernel's spectrum spares the inverse a pass over the rows.
        response = torch.fft.rfft(kernel, size, norm="forward")[:, None]
        spectra = torch.fft.rfft(z.to(kernel.dtype), size).unflatten(1, (len(kernel), -1))
        product = (spectra * response).flatten(1, 2)
        return torch.fft.irfft(product, size, norm="forward")[..., :length].to(z.dtype)

    return _gated(convolve, u, *gates, **epilogue)


@cache
def _compiled_rfft() -> Convolution:
    return torch.compile(_rfft, fullgraph=True)


def rfft(inputs: Inputs, backward: bool, compiled: bool = False) -> Method:
    return _for_rival(inputs).method(_compiled_rfft() if compiled else _rfft, backward)


def _direct_rival(
    inputs: Inputs,
    backward: bool,
    depthwise: Callable[..., Tensor],
    fuses: tuple[str, ...] = (),
    note: str = "",
) -> Method:
    """`depthwise(z, weight, bias, activation)` takes `Conv1d`'s order of taps."""

    def convolve(
        u: Tensor,
        kernel: Tensor,
        circular: bool,
        *gates: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        own, other = (activation, None) if activation in fuses else (None, activation)
        weight, bias = kernel.flip(1).to(u.dtype), cast(bias, u.dtype)
        return _gated(lambda z: depthwise(z, weight, bias, own), u, *gates, activation=other)

    return _for_rival(inputs).method(convolve, backward, note)


def _long_rival(
    inputs: Inputs, backward: bool, causal: Callable[[Tensor, Tensor], Tensor]
) -> Method:
    """`causal(z, kernel)` takes our order of taps."""

    def convolve(
        u: Tensor, kernel: Tensor, circular: bool, *gates: Tensor, **epilogue: Any
    ) -> Tensor:
        return _gated(lambda z: causal(z.contiguous(), kernel.to(z.dtype)), u, *gates, **epilogue)

    return _for_rival(inputs).method(convolve, backward, _gates_note(inputs))


def _gates_note(inputs: Inputs) -> str:
    return "gates in PyTorch" if inputs.gates else ""


def conv1d(inputs: Inputs, backward: bool) -> Method:
    def depthwise(z: Tensor, weight: Tensor, bias: Tensor | None, activation: None) -> Tensor:
        padding = weight.shape[1] - 1
        y = torch.conv1d(z, weight[:, None], bias, padding=padding, groups=len(weight))
        return y[..., : z.shape[2]]

    return _direct_rival(inputs, backward, depthwise)


def causal_conv1d(inputs: Inputs, backward: bool) -> Method:
    from causal_conv1d import causal_conv1d_fn

    def depthwise(z: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        return causal_conv1d_fn(z, weight, bias, activation=activation)

    return _direct_rival(inputs, backward, depthwise, ("silu",), _gates_note(inputs))


def subquadratic_ops(inputs: Inputs, backward: bool) -> Method:
    from subquadratic_ops_torch.causal_conv1d import causal_conv1d as direct
    from subquadratic_ops_torch.fft_causal_conv1d import fft_causal_conv1d

    def depthwise(z: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        if inputs.shape.channel_last:
            return direct(
                z.mT, weight.T.contiguous(), bias, activation or "identity", channel_last=True
            ).mT
        return direct(z, weight, bias, activation or "identity")

    if inputs.kernel.shape[1] in _SUBQUADRATIC_DIRECT_TAPS:
        return _direct_rival(inputs, backward, depthwise, ("silu",), _gates_note(inputs))
    return _long_rival(inputs, backward, fft_causal_conv1d)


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

    return _long_rival(inputs, backward, fft_causal_conv1d)
