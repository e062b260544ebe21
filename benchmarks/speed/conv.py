"""The long convolution at the headline shapes. Every time includes the kernel's own transform."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from lswm_kernels.bench import conv as run
from lswm_kernels.bench.conv import Shape
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.conv.backends import cuda, torch_fft
from lswm_kernels.conv.backends.contract import Operands

BF16, FP32 = torch.bfloat16, torch.float32
_SMOKE = [Shape(2, 16, 256, FP32)]
_ON_CPU = [
    Shape(8, 256, 4096, FP32),
    Shape(32, 128, 256, FP32),
    Shape(1, 64, 2**16, FP32),
]
_ON_GPU = [
    *(Shape(64, 768, length, BF16) for length in (2048, 512, 1024, 4096, 8192, 16384)),
    Shape(8, 768, 2**17, BF16),
    Shape(1, 768, 2**20, BF16),
    Shape(64, 768, 2048, BF16, gated=False),
    Shape(64, 768, 2048, FP32),
    Shape(64, 768, 4096, BF16, circular=True),
    Shape(8, 768, 2**17, BF16, taps=128),
]


def cases(device: torch.device, smoke: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    for index, shape in enumerate(_SMOKE if smoke else _ON_GPU if on_gpu else _ON_CPU):
        inputs = run.Inputs.random(shape, device)
        # Two compilations serve all the lengths, and any other change would cost one more.
        compiled = not smoke and (index < 8 if on_gpu else index == 0)
        for backward in (False, True):
            yield _case(inputs, backward, compiled)


def _case(inputs: run.Inputs, backward: bool, compiled: bool) -> Case:
    case, shape = run.beside_rivals(inputs, backward, compiled), inputs.shape
    if not backward:
        case.methods["fft_conv, the kernel's transform alone"] = partial(_spectrum, inputs)
    direction = "forward + backward" if backward else "forward"
    on_curve = shape == Shape(64, 768, shape.length, BF16)
    curve = (f"B = 64, H = 768, {direction}, against L", shape.length) if on_curve else None
    return replace(case, curve=curve)


def _spectrum(inputs: run.Inputs) -> Method:
    """The part of our forward that depends on the kernel alone."""
    operands, circular = (
        Operands(inputs.u, inputs.kernel, None, None, None, None),
        inputs.shape.circular,
    )

    def on_cuda() -> None:
        call = cuda.Call(operands, circular, backward=False)
        for channels, steps in call.channel_groups([]):
            steps.spectrum(cuda.Taps(inputs.kernel[channels]))

    def on_torch() -> None:
        transform = torch_fft.Transform(operands, circular)
        for channels in transform.channel_groups():
            transform.of_taps(operands, channels)

    return Method(on_cuda if run.chosen_backend(inputs) == "cuda" else on_torch, share=inputs.share)
