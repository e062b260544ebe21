"""Inputs for the convolution, and the comparison of a backend's results with float64."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lswm_kernels import fft_conv
from lswm_kernels._core.tensors import relative_error

ROWS = ("u", "pre_gate", "post_gate")
TAPS = ("kernel", "skip", "reverse_kernel")
OPTIONAL = ("skip", "pre_gate", "post_gate", "reverse_kernel")
GPU_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-13}


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"


@dataclass(frozen=True)
class Problem:
    """The loss is Σ y·dy."""

    inputs: dict
    dy: Tensor
    circular: bool = False
    resets: Tensor | None = None
    activation: str | None = None

    def but(self, **changes):
        """With these inputs replaced; None removes one."""
        inputs = {name: x for name, x in (self.inputs | changes).items() if x is not None}
        return replace(self, inputs=inputs)

    def activated(self, activation):
        """With a bias, and this activation or none."""
        like = self.inputs["kernel"]
        bias = torch.randn(self.dy.shape[1], dtype=like.dtype, device=like.device)
        return replace(self.but(bias=bias), activation=activation)

    def packed(self, *rows):
        """With each row cut into documents of these lengths."""
        starts = [[position == 0 for size in row for position in range(size)] for row in rows]
        return replace(self, resets=torch.tensor(starts))

    def shared(self, filters, own_skips=True):
        names = [
            name for name in TAPS if name in self.inputs and not (own_skips and name == "skip")
        ]
        return self.but(**{name: self.inputs[name][:filters] for name in names})

    def without(self, *names):
        return self.but(**dict.fromkeys(names))

    def map(self, change):
        inputs = {name: change(x) for name, x in self.inputs.items()}
        return replace(self, inputs=inputs, dy=change(self.dy))

    def solve(self, backend, wanted=None, function=fft_conv, layout=lambda x: x):
        """y, and the gradient of each wanted input, by name. `layout` acts on the device."""
        placed = self.map(lambda x: layout(x.to(backend.device)).detach())
        leaves = {name: placed.inputs[name].requires_grad_() for name in wanted or self.inputs}
        options = {} if self.resets is None else {"resets": self.resets.to(backend.device)}
        if self.activation is not None:
            options["activation"] = self.activation
        y = function(**placed.inputs, **options, circular=self.circular, backend=backend.name)
        gradients = torch.autograd.grad(y, list(leaves.values()), placed.dy)
        results = zip(("y", *leaves), (y, *gradients), strict=True)
        return {name: value.detach().cpu() for name, value in results}

    def as_function(self, backend):
        """fft_conv with this problem's options, taking its inputs by position."""
        names, options = (
            list(self.inputs),
            {"circular": self.circular, "activation": self.activation},
        )
        return lambda *inputs: fft_conv(
            **dict(zip(names, inputs, strict=True)), **options, backend=backend.name
        )

    def exact(self):
        return self.map(Tensor.double).solve(Backend("reference"))

    def check(self, backend, **options):
        results = self.solve(backend, **options)
        for name, result in results.items():
            assert result.dtype == self.inputs["u" if name == "y" else name].dtype, name
        assert_accurate(results, self.exact())
        return results


def tolerance(exact, dtype):
    """In 16 bits, half as much again as rounding the exact result would cost."""
    return TOLERANCE.get(dtype) or 1.5 * relative_error(exact.to(dtype), exact)


def assert_accurate(results, exact):
    beyond = {}
    for name, result in results.items():
        error, limit = relative_error(result, exact[name]), tolerance(exact[name], result.dtype)
        if not error <= limit:
            beyond[name] = f"{error:.2e} > {limit:.2e}"
    assert not beyond


def assert_same_bits(results, expected):
    assert [name for name in results if not torch.equal(results[name], expected[name])] == []


def random_problem(
    batch, channels, length, taps=None, reverse=None, dtype=torch.float32, circular=False
):
    """Every term of y is about as large as the others. `taps` defaults to the length."""
    wide = torch.promote_types(dtype, torch.float32)

    def kernel(size):
        return torch.randn(channels, size, dtype=wide) / max(1, min(size, length)) ** 0.5

    u, pre_gate, post_gate, dy = (
        torch.randn(batch, channels, length, dtype=wide).to(dtype) for _ in range(4)
    )
    return Problem({}, dy, circular).but(
        u=u,
        kernel=kernel(length if taps is None else taps),
        skip=torch.randn(channels, dtype=wide),
        pre_gate=pre_gate,
        post_gate=post_gate,
        reverse_kernel=None if reverse is None else kernel(reverse),
    )


def reversed_strides(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def embedded(x, start, step=1):
    """x's values as a slice of a tensor of NaN that is larger every way."""
    larger = x.new_full([size * step + 4 for size in x.shape], torch.nan)
    return larger[tuple(slice(start, start + size * step, step) for size in x.shape)].copy_(x)


LAYOUTS = {
    "transposed": reversed_strides,
    "channel-last": lambda x: x.mT.contiguous().mT if x.ndim == 3 else x,
    "channel-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim == 3 else x,
    "sliced": lambda x: embedded(x, 2),
    "misaligned": lambda x: embedded(x, 1),
    "stepped": lambda x: embedded(x, 0, step=2),
}
