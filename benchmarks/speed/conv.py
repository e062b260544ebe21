"""The long convolution at the headline shapes. Every time includes the kernel's own transform."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.speed import Planned
from lswm_kernels.bench import conv as run
from lswm_kernels.bench.conv import Shape
from lswm_kernels.bench.measure import Case, Headline

BF16, FP32 = torch.bfloat16, torch.float32
_DOCUMENTS = 50, 2000  # the shortest and the longest


def _short_filter(batch: int, channels: int, length: int, dtype: torch.dtype) -> Shape:
    """The convolution at the start of a Mamba block."""
    return Shape(
        batch, channels, length, dtype, gated=False, taps=4, activation="silu", channel_last=True
    )


_SMOKE = [
    Shape(2, 16, 256, FP32),
    Shape(2, 16, 256, FP32, taps=3),
    Shape(2, 16, 256, FP32, sharers=4),
    Shape(2, 16, 256, FP32, documents=(5, 100)),
    _short_filter(2, 16, 256, FP32),
]
_ON_CPU = [
    Shape(8, 256, 4096, FP32),
    Shape(64, 256, 8, FP32),
    Shape(24, 128, 200, FP32),
    Shape(32, 128, 256, FP32),
    Shape(8, 128, 1024, FP32),
    Shape(1, 64, 2**16, FP32),
    Shape(8, 128, 2048, FP32, taps=3),
    _short_filter(8, 128, 2048, FP32),
    _short_filter(32, 256, 128, FP32),
    _short_filter(2, 1024, 1024, FP32),
    Shape(1, 256, 4096, FP32, sharers=16),
    Shape(1, 128, 2**14, FP32, documents=_DOCUMENTS),
]
_THREE_PASS = Shape(8, 768, 2**17, BF16)
_ON_GPU = [
    *(Shape(64, 768, length, BF16) for length in (2048, 512, 1024, 4096, 8192, 16384)),
    _THREE_PASS,
    Shape(1, 768, 2**20, BF16),
    Shape(64, 768, 2048, BF16, gated=False),
    Shape(64, 768, 2048, FP32),
    Shape(64, 768, 4096, BF16, circular=True),
    Shape(8, 768, 2**17, BF16, taps=128),
    Shape(64, 768, 2048, BF16, taps=3),
    _short_filter(8, 4096, 4096, BF16),
    Shape(1, 4096, 8192, BF16, sharers=16),
    Shape(8, 768, 2**14, BF16, documents=_DOCUMENTS),
]
_RIVALS = "rfft", "rfft, compiled", "FlashFFTConv", "cuDNN", "subquadratic-ops"


def cases(device: torch.device, smoke: bool) -> Iterator[Planned]:
    on_gpu = device.type == "cuda"
    for index, shape in enumerate(_SMOKE if smoke else _ON_GPU if on_gpu else _ON_CPU):
        for backward in (False, True) if on_gpu or index == 0 else (True,):
            # Two compilations serve all the lengths, and any other change would cost one more.
            compiled = not smoke and (index < 8 if on_gpu else index == 0 and backward)
            headline = None
            if backward and not on_gpu:
                headline = _group(shape)
            elif backward and (index == 0 or shape == _THREE_PASS):
                sizes = f"B = {shape.batch}, H = {shape.channels}, L = {shape.length}"
                headline = Headline(f"fft_conv training, {sizes}", "fft_conv", _RIVALS)
            direction = "forward + backward" if backward else "forward"
            curve = f"B = 64, H = 768, {direction}, against L", shape.length
            yield Planned(
                run.case_name(shape, backward),
                partial(_case, shape, device, backward, compiled, index == 0 and backward),
                curve if shape == Shape(64, 768, shape.length, BF16) else None,
                headline,
            )


def _group(shape: Shape) -> Headline:
    """On a CPU, every case counts towards one of two headlines."""
    label = "filters of 3 or 4 taps" if shape.taps else "filters as long as the row"
    return Headline(f"fft_conv training, {label}", "fft_conv", (*_RIVALS, "conv1d"))


def _case(
    shape: Shape, device: torch.device, backward: bool, compiled: bool, with_torch: bool
) -> Case:
    inputs = run.Inputs.random(shape, device)
    case = run.beside_rivals(inputs, backward, compiled)
    if not with_torch:
        return case
    ours, *rivals = case.methods.items()
    on_torch = 'fft_conv, backend="torch"', partial(run.ours, inputs, backward, "torch")
    return replace(case, methods=dict([ours, on_torch, *rivals]), ours=2)
