"""Measures one backend against the float64 reference. `check` runs this in a process of its own."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels import fft_conv, lswm
from lswm_kernels.accuracy import relative_error
from lswm_kernels.conv import backends as conv_backends
from lswm_kernels.recurrence import backends as recurrence_backends

_WIDTH, _STEPS, _LENGTH = 128, 48, 1000
_TF32_EPSILON = 2**-10


class Operator(NamedTuple):
    name: str
    run: Callable[..., Tensor]  # (backend, *inputs) -> an output shaped like the first input
    inputs: list[Tensor]
    fp32_limits: tuple[float, float]  # for the output, and for the gradients
    placements: list[tuple[str, str]]  # backend and kind of device
    unsupported: Callable[[str, torch.device], str | None]


def operators() -> Iterator[Operator]:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    # Larger than the published init, under which h is so small that faults would hide.
    yield Operator(
        "lswm",
        lambda backend, *inputs: lswm(*inputs, backend=backend)[0],
        [randn(3, _STEPS, _WIDTH), randn(6, _WIDTH, _WIDTH) / _WIDTH**0.5, randn(6, _WIDTH) / 2],
        (1e-5, 1e-4),
        [("cpu", "cpu"), ("cuda", "cuda"), ("triton", "cuda")],
        lambda name, device: recurrence_backends.BACKENDS[name].unsupported(
            device, torch.float32, _WIDTH
        ),
    )
    yield Operator(
        "fft_conv",
        lambda backend, u, kernel, skip, pre, post: fft_conv(
            u, kernel, skip, pre_gate=pre, post_gate=post, backend=backend
        ),
        [
            randn(3, 8, _LENGTH),
            randn(8, _LENGTH) / _LENGTH**0.5,
            randn(8),
            *randn(2, 3, 8, _LENGTH),
        ],
        (2e-6, 2e-6),
        [("cpu", "cpu"), ("torch", "cpu"), ("cuda", "cuda"), ("torch", "cuda")],
        lambda name, device: conv_backends.BACKENDS[name].unsupported(
            device, torch.float32, _LENGTH
        ),
    )


def verdicts(operator: Operator, backend: str, device: torch.device) -> Iterator[str]:
    """A line for each precision. Where this process allows TF32, that gets a line of its own."""
    # In fewer bits the limit is a few roundings. A fault gives errors near 1.
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        limits = (8 * _TF32_EPSILON,) * 2  # twice fp16's, since tensor cores truncate to TF32
        yield f"{'tf32':<9}{_verdict(operator, backend, device, torch.float32, limits)}"
        torch.set_float32_matmul_precision("highest")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        narrow = (4 * torch.finfo(dtype).eps,) * 2
        limits = operator.fp32_limits if dtype == torch.float32 else narrow
        name = str(dtype).removeprefix("torch.")
        yield f"{name:<9}{_verdict(operator, backend, device, dtype, limits)}"


def _verdict(
    operator: Operator,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    limits: tuple[float, float],
) -> str:
    inputs = [tensor.to(dtype) for tensor in operator.inputs]
    exact = _results(operator, "reference", [tensor.double() for tensor in inputs])
    try:
        results = _results(operator, backend, [tensor.to(device) for tensor in inputs])
        output, *gradients = map(relative_error, results, exact)
    except Exception as error:  # the other precisions may still work
        return f"FAILED: {type(error).__name__}: {error}"
    passed = output <= limits[0] and max(gradients) <= limits[1]
    return f"{output:.1e} / {max(gradients):.1e}  {'ok' if passed else 'WRONG'}"


def _results(operator: Operator, backend: str, inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = operator.run(backend, *leaves)
    return [output, *torch.autograd.grad(output, leaves, inputs[0].flip(0))]


if __name__ == "__main__":
    _, index, backend, kind = sys.argv
    for verdict in verdicts(list(operators())[int(index)], backend, torch.device(kind)):
        print(verdict, flush=True)
