"""The self-test's problems: for a set of kernels, small calls that use every part of them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lswm_kernels.conv.backends import torch_fft
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda.kernels import Activation, Framing, RowFormat, Transform
from lswm_kernels.conv.backends.cuda.plan import MAX_LENGTH, Choice
from lswm_kernels.runtime import cuda, self_test

_FP32_LIMIT = 1e-5  # sound kernels stay below 1e-6; in 16 bits the limit is one epsilon


class Case(NamedTuple):
    """A call on the CPU, and the plan that it is held to."""

    plan: str
    call: Call
    dy: Tensor | None  # for a backward
    wanted: Sequence[str] = Gradients._fields  # unless the call lacks the operand


class Draw:
    """Makes random calls with every operand, and their dy."""

    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)

    def __call__(
        self,
        shape: tuple[int, int, int],
        filters: int,
        taps: int,
        reverse_taps: int,
        dtype: torch.dtype,
        activation: Activation,
        own_skips: bool,
    ) -> tuple[Call, Tensor]:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

        _, channels, length = shape
        u, pre_gate, post_gate, noise = normal(4, *shape)
        # With noise alone, the gradients of skip and bias would be sums that nearly cancel.
        dy = noise + (u * pre_gate + 1) * post_gate / length**0.5 * 4
        call = Call(
            u.to(dtype),
            normal(filters, taps) / taps**0.5,
            normal(channels if own_skips else filters),
            pre_gate.to(dtype),
            post_gate.to(dtype),
            normal(filters, reverse_taps) / taps**0.5 if reverse_taps else None,
            bias=None if activation == Activation.NONE else normal(channels),
            activation={Activation.SILU: "silu", Activation.GELU: "gelu"}.get(activation),
        )
        return call, dy.to(dtype)


class Kernels(Hashable, Protocol):
    """On a given GPU, this decides every kernel that one direction of a call launches."""

    def cases(self, draw: Draw) -> list[Case]: ...

    def lay(self, name: str, rows: Tensor) -> Tensor:
        """`rows` in the layout that the kernels expect of u, dy, dpre_gate or the like."""


def require(device: torch.device, kernels: Kernels) -> None:
    """Raises `self_test.Failure` unless these kernels pass."""
    subject = type(kernels), kernels  # named tuples of two kinds may be equal
    self_test.require(device, subject, cuda.compiler.version, lambda: _trial(kernels, device))


def _trial(kernels: Kernels, device: torch.device) -> self_test.Trial:
    from lswm_kernels.conv.backends import cuda as backend  # which imports this module

    cases = kernels.cases(Draw())

    def on_device(name: str, tensor: Tensor) -> Tensor:
        return kernels.lay(name, tensor.to(device)) if tensor.dim() == 3 else tensor.to(device)

    def in_float64(name: str, tensor: Tensor) -> Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor

    def run() -> dict[str, Tensor]:
        return _solve(cases, backend, on_device, lambda case: [Choice(case.plan, 1)])

    exact = _solve(cases, torch_fft, in_float64, lambda case: [])
    rounding = max(_FP32_LIMIT, torch.finfo(cases[0].call.u.dtype).eps)
    limits = {name: rounding if x.dim() == 3 else _FP32_LIMIT for name, x in exact.items()}
    return self_test.Trial(run, exact, limits)


def _solve(
    cases: list[Case],
    backend: Any,
    place: Callable[[str, Tensor], Tensor],
    options: Callable[[Case], list[Choice]],
) -> dict[str, Tensor]:
    def unwritten(name: str, like: Tensor) -> Tensor:
        return place(name, torch.full_like(like, torch.nan))

    results: dict[str, Tensor] = {}
    for case in cases:
        given = {name: x for name, x in case.call._asdict().items() if isinstance(x, Tensor)}
        placed: dict[str, Any] = {name: place(name, x) for name, x in given.items()}
        call, where = case.call._replace(**placed), f"at length {case.call.u.shape[2]}"
        if case.dy is None:
            results[f"y {where}"] = y = unwritten("y", given["u"])
            backend.forward(call, y, *options(case))
            continue
        to = {name: unwritten(f"d{name}", given[name]) for name in case.wanted if name in given}
        gradients = Gradients._make(map(to.get, Gradients._fields))
        backend.backward(call, place("dy", case.dy), gradients, *options(case))
        results |= {f"the gradient of {name} {where}": x for name, x in to.items()}
    return results


def at_an_odd_address(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (1, 0))[..., 1:]


def resets_at(length: int, *rows: list[int]) -> Tensor:
    resets = torch.zeros(len(rows), length, dtype=torch.bool, device="cpu")
    for row, starts in zip(resets, rows, strict=True):
        row[starts] = True
    return resets


class Transforms(NamedTuple):
    """The `Kernels` of one of `schedule`'s plans."""

    backward: bool
    plan: str
    log_size: int
    rows: RowFormat

    def cases(self, draw: Draw) -> list[Case]:
        """Blocks are left part empty, and take several rows in turn."""
        log_size, rows, cases = self.log_size, self.rows, []
        filters = Transform(log_size, log_size).teams + 1 if log_size < 17 else 1
        samples = 5 if log_size < 12 else 2 if log_size < 19 else 1
        if self.plan.startswith("pipeline"):  # its ring comes round at the fifth job
            samples = 5 if log_size > 16 else 3
        for length, *taps in self._geometries():
            shape = samples, filters * (1 + rows.shared), length
            call, dy = draw(
                shape, filters, taps[0], taps[1], rows.dtype, rows.activation, rows.own_skips
            )
            call = call._replace(circular=rows.framing == Framing.CIRCULAR)
            if rows.framing == Framing.DOCUMENT:
                call = call._replace(resets=resets_at(length, *[[length - taps[0]]] * samples))
            cases.append(Case(self.plan, call, dy if self.backward else None))
        return cases

    def lay(self, name: str, rows: Tensor) -> Tensor:
        return rows if self.rows.paired else at_an_odd_address(rows)

    def _geometries(self) -> Iterator[tuple[int, int, int]]:
        """Lengths and taps that the plan lays in the kernels' transform with their framing."""
        size, framing = 1 << self.log_size, self.rows.framing
        short = 2 if self.rows.paired else 1  # of a round length
        if framing in (Framing.HALF, Framing.PADDED, Framing.HALVES):
            length = size * (1 + (framing == Framing.HALVES)) - short * (framing != Framing.HALF)
            yield length, length, 0 if framing == Framing.HALVES else length - 1
        elif framing == Framing.DOCUMENT:
            yield size + size // 2 + 1, size, size - 1
        else:
            taps = size // 2, size // 4
            yield min(3 * size, MAX_LENGTH) - short, *taps
            if framing == Framing.SLIDING and self.backward:  # a single window holds the whole row
                yield size + size // 2 - short, *taps
