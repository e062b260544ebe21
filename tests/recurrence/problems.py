"""Inputs for the recurrence, and the comparison of a backend's results with float64."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lswm_kernels import LSWMState, lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.state import state_dtype
from tests.recurrence import rounding

DATA = Path(__file__).parents[1] / "data"
FIELDS = LSWMState._fields
OUTPUTS = ("y", *FIELDS)
# (outputs, gradients). In 16 bits, the limit is twice the error of tests/recurrence/rounding.py.
TOLERANCE = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-12, 1e-11)}
GPU_DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    emulated: bool = False


@dataclass(frozen=True)
class Problem:
    """The loss is Σ y·dy + Σ final state·dstate; either part may be None."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    state: tuple | None
    dy: Tensor | None
    dstate: tuple | None
    lengths: Tensor | None = None
    resets: Tensor | None = None
    grad_clip: float | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def to(self, dtype, device="cpu"):
        def cast(value, dtype=None):
            if isinstance(value, tuple):
                return tuple(cast(field, dtype) for field in value)
            return None if value is None else value.to(device, dtype)

        narrow = {name: cast(getattr(self, name), dtype) for name in ("x", "weight", "bias", "dy")}
        wide = {name: cast(getattr(self, name), state_dtype(dtype)) for name in ("state", "dstate")}
        return self.but(**narrow, **wide, lengths=cast(self.lengths), resets=cast(self.resets))

    def solve(self, backend, function=lswm, **options):
        """Every output, and the gradient of every input, by name."""
        p = self.to(self.x.dtype, backend.device)
        leaves = {"dx": p.x, "dweight": p.weight, "dbias": p.bias}
        leaves |= {f"d{name}": field for name, field in zip(FIELDS, p.state or (), strict=False)}
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
        x, weight, bias, *state = leaves.values()
        options |= {"lengths": p.lengths, "resets": p.resets, "grad_clip": p.grad_clip}
        y, final = function(x, weight, bias, state or None, backend=backend.name, **options)
        seeds = zip((y, *final), (p.dy, *(p.dstate or [None] * 5)), strict=True)
        outputs, seeds = zip(*[pair for pair in seeds if pair[1] is not None], strict=True)
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), seeds, materialize_grads=True
        )
        results = zip((*OUTPUTS, *leaves), (y, *final, *gradients), strict=True)
        return {name: value.detach().cpu() for name, value in results}

    def exact(self):
        return self.to(torch.float64).solve(Backend("reference"))

    def limits(self, exact):
        if self.x.dtype in TOLERANCE:
            return {name: TOLERANCE[self.x.dtype][name not in OUTPUTS] for name in exact}
        cost = errors(rounding.solve(self), exact)
        # One field's error is a small sample, so the five are held to their worst.
        for group in (FIELDS, [f"d{name}" for name in FIELDS if f"d{name}" in cost]):
            cost |= {name: max(cost[other] for other in group) for name in group}
        return {name: 2 * error for name, error in cost.items()}

    def check(self, backend, **options):
        results, exact = self.solve(backend, **options), self.exact()
        assert results["y"].dtype == results["dx"].dtype == self.x.dtype
        assert results["h"].dtype == state_dtype(self.x.dtype)
        assert_within(results, exact, self.limits(exact))
        return results


def errors(results, exact):
    return {name: relative_error(results[name], exact[name]) for name in exact}


def assert_within(results, exact, limits):
    beyond = {
        name: f"{error:.2e} > {limits[name]:.2e}"
        for name, error in errors(results, exact).items()
        if not error <= limits[name]
    }
    assert not beyond, beyond


def assert_same_bits(results, expected):
    assert [name for name in expected if not torch.equal(results[name], expected[name])] == []


def random_problem(rows, steps, width, heads=1, dtype=torch.float32, scale=2.0):
    """Weights at twice the published scale and an arbitrary state: every term is then large."""
    features, lead = heads * width, (6,) if heads == 1 else (heads, 6)
    bias = torch.randn(*lead, width) / 2
    bias[..., 0, :] += 1.5
    return Problem(
        x=torch.randn(rows, steps, features),
        weight=(2 * torch.rand(*lead, width, width) - 1) * scale * width**-0.5,
        bias=bias,
        state=tuple(torch.randn(5, rows, features)),
        dy=torch.randn(rows, steps, features),
        dstate=tuple(torch.randn(5, rows, features)),
    ).to(dtype)


def long_memory_problem(rows, steps, dtype=torch.float32):
    """Weights trained to recall the needle, one of tokens 0 to 7, through noise."""
    trained = torch.load(DATA / "long_memory_weights.pt", weights_only=True)
    tokens = torch.randint(8, 16, (rows, steps))
    tokens[:, 0] = torch.randint(8, (rows,))
    x = trained["embedding"][tokens]
    dstate = tuple(torch.randn(5, rows, x.shape[2]))
    return Problem(x, trained["weight"], trained["bias"], None, torch.randn_like(x), dstate).to(
        dtype
    )
