"""Time the likeliest launch plans for one shape on this GPU, and store the fastest."""

import argparse
import math

import torch

from lswm_kernels import fft_conv, lswm
from lswm_kernels._core import tuning
from lswm_kernels.bench import recurrence, tables
from lswm_kernels.cli import options, shapes
from lswm_kernels.runtime import cache, devices, switches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_operators(parser)


def run(arguments: argparse.Namespace) -> int:
    device = options.device(arguments.device)
    if devices.gpu_limits(device) is None:
        raise RuntimeError("only the GPU kernels have plans to tune, and this needs a GPU")
    call = _recurrence if arguments.operator == "lswm" else _convolution
    with tuning.measuring() as measured, torch.set_grad_enabled(not arguments.forward_only):
        y = call(arguments, device)
        if y.requires_grad:
            y.backward(torch.ones_like(y))
    if not measured or math.inf in (min(t.values(), default=math.inf) for t in measured.values()):
        raise RuntimeError("nothing was timed, because no GPU kernel takes this call")
    for problem, timings in measured.items():
        fastest = min(timings.values())
        rows = [
            [name, tables.duration(seconds), f"{seconds / fastest:.2f}"]
            if seconds < math.inf
            else [name, "failed its self-test, or ran out of memory", ""]
            for name, seconds in timings.items()
        ]
        print(f"{problem}\n\n{tables.table(['Plan', 'Time', 'Ratio'], rows, aligned=True)}")
    print(
        "In each table the first plan is the estimate's. Calls of this shape will now take the "
        f"fastest, which is stored in {cache.directory()}."
    )
    if arguments.operator == "lswm" and switches.spare_multiprocessors() is None:
        print(
            "A job of several processes leaves SMs to NCCL, and so has other plans. For one, set "
            "LSWM_KERNELS_SPARE_SMS to the same number here and there."
        )
    return 0


def _recurrence(arguments: argparse.Namespace, device: torch.device) -> torch.Tensor:
    inputs = recurrence.Inputs.random(shapes.recurrence_shape(arguments, device), device)
    x, weight, bias = [tensor.requires_grad_() for tensor in (inputs.x, inputs.weight, inputs.bias)]
    return lswm(x, weight, bias, backend=arguments.backend)[0]


def _convolution(arguments: argparse.Namespace, device: torch.device) -> torch.Tensor:
    shape = shapes.conv_shape(arguments, device)

    def leaf(*sizes: int, dtype: torch.dtype = shape.dtype) -> torch.Tensor:
        return torch.randn(sizes, dtype=dtype, device=device, requires_grad=True)

    rows = shape.batch, shape.channels, shape.length
    wide = torch.promote_types(shape.dtype, torch.float32)
    return fft_conv(
        leaf(*rows),
        leaf(shape.channels, shape.taps or shape.length, dtype=wide),
        pre_gate=leaf(*rows) if shape.gated else None,
        post_gate=leaf(*rows) if shape.gated else None,
        circular=shape.circular,
        backend=arguments.backend,
    )
