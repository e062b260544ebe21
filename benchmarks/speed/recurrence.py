"""The recurrence at the headline shapes and over widths, and a single step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from lswm_kernels import LSWM, lswm
from lswm_kernels.accuracy import relative_error
from lswm_kernels.bench import recurrence as run
from lswm_kernels.bench.measure import Case, Headline, Method
from lswm_kernels.bench.recurrence import Shape

BF16, FP32 = torch.bfloat16, torch.float32
# dtype, rows, steps, heads, width
_SHAPES = {
    "smoke": [Shape(FP32, 2, 8, 1, 16)],
    "cpu": [
        Shape(FP32, 32, 1024, 1, 128),
        Shape(FP32, 1, 1024, 1, 128),
        Shape(FP32, 1, 512, 1, 512),
    ],
    "cuda": [
        Shape(BF16, 32, 4096, 1, 128),
        Shape(BF16, 16, 4096, 6, 128),
        Shape(FP32, 32, 4096, 1, 128),
        *(Shape(BF16, 16, 1024, 1, width) for width in (512, 768, 1024, 2048)),
        Shape(BF16, 128, 512, 1, 1024),
    ],
}
# The sweep over widths: rows, steps and the widths.
_SWEEPS = {
    "smoke": (2, 8, (1, 16)),
    "cpu": (32, 64, (1, 16, 64, 256, 1024)),
    "cuda": (16, 128, (1, 16, 64, 256, 1024, 4096)),
}


def cases(device: torch.device, smoke: bool) -> Iterator[Case]:
    kind = "smoke" if smoke else device.type
    for index, shape in enumerate(_SHAPES[kind]):
        for backward in (True,) if kind == "cuda" and index > 0 else (True, False):
            yield _headline_case(run.Inputs.random(shape, device, backward))
    yield _single_step(device)
    rows, steps, widths = _SWEEPS[kind]
    for width in widths:
        shape = Shape(_SHAPES[kind][0].dtype, rows, steps, 1, width)
        yield _on_the_curve(run.Inputs.random(shape, device))
    if kind == "cuda":  # last, so that a slow build costs no other case its time
        for shape in _SHAPES[kind][:2]:
            yield _beside_built_rivals(run.Inputs.random(shape, device))


def _headline_case(inputs: run.Inputs) -> Case:
    dtype, rows, _, heads, width = inputs.shape
    sizes = f"width {width}" if heads == 1 else f"{heads} heads of {width}"
    work = "inference" if inputs.dy is None else "training"
    label = f"lswm {work}, {sizes}, B = {rows}{', bf16' if dtype == BF16 else ''}"
    rivals = ("nn.LSTM", "nn.GRU", "reference loop", "loop under a CUDA graph")
    return replace(run.beside_rivals(inputs), headline=Headline(label, "lswm", rivals))


def _on_the_curve(inputs: run.Inputs) -> Case:
    case, shape = run.beside_rivals(inputs), inputs.shape
    methods = {name: case.methods[name] for name in ("lswm", "nn.LSTM", "reference loop")}
    title = f"B = {shape.rows}, T = {shape.steps}, against width"
    return replace(case, methods=methods, curve=(title, shape.width))


def _beside_built_rivals(inputs: run.Inputs) -> Case:
    methods = {"lswm": partial(run.ours, inputs), **run.rivals_to_build(inputs, compiled=True)}
    return Case(f"{inputs.shape}, beside built rivals", methods, inputs.shape.steps)


def _single_step(device: torch.device) -> Case:
    layer = LSWM(128, device=device).requires_grad_(False)
    cell = nn.LSTMCell(128, 128, device=device).requires_grad_(False)
    x = torch.randn(1, 1, 128, device=device)
    inputs = run.Inputs.of(x, layer)
    operands = (inputs.x, inputs.weight, inputs.bias)
    (_, state), (_, layer_state), cell_state = lswm(*operands), layer(x), cell(x[0])
    wide = [tensor.double() for tensor in operands]
    exact, _ = lswm(*wide, [field.double() for field in state], backend="reference")

    def ours(call: Callable[[], tuple]) -> Method:
        return Method(call, relative_error(call()[0], exact), limit=1e-5)

    methods = {
        "lswm": partial(ours, partial(lswm, *operands, state)),
        "LSWM, the whole layer": partial(ours, partial(layer, x, layer_state)),
        "nn.LSTMCell": lambda: Method(partial(cell, x[0], cell_state)),
    }
    return Case("one inference step, width 128, B = 1", methods)
