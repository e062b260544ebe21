"""The recurrence, forward + backward, at the headline shapes and over widths; and a single step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from lswm_kernels import LSWM, lswm
from lswm_kernels.accuracy import relative_error
from lswm_kernels.bench import recurrence as run
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.bench.recurrence import Shape

BF16, FP32 = torch.bfloat16, torch.float32
# dtype, rows, steps, heads, width
_ON_CPU = [Shape(FP32, 32, 1024, 1, 128), Shape(FP32, 1, 1024, 1, 128)]
_ON_GPU = [
    Shape(BF16, 32, 4096, 1, 128),
    Shape(BF16, 16, 4096, 6, 128),
    Shape(FP32, 32, 4096, 1, 128),
    Shape(BF16, 32, 4096, 1, 256),
]
_WIDTHS = (1, 16, 64, 256, 512, 1024, 2048, 4096)


def cases(device: torch.device, smoke: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    shapes = [Shape(FP32, 2, 8, 1, 16)] if smoke else _ON_GPU if on_gpu else _ON_CPU
    for index, shape in enumerate(shapes):
        inputs = run.Inputs.random(shape, device)
        case = run.beside_rivals(inputs, compiled=not smoke and (index == 0 or not on_gpu))
        case.methods["matmul, same FLOP"] = partial(_matmul, inputs, min(2 * shape.steps, 8192))
        yield case
    yield _single_step(device)
    for rows in (2,) if smoke else (32,) if on_gpu else (32, 1):
        for width in _WIDTHS[:2] if smoke else _WIDTHS:
            yield _at_width(device, rows, 8 if smoke else 128 if on_gpu else 16, width)


def _matmul(inputs: run.Inputs, size: int) -> Method:
    """The case's 36·d² FLOP per head, row and step, at the rate of one large product."""
    a, result = (torch.randn(size, size).to(inputs.x) for _ in range(2))
    flop = 6 * inputs.weight.numel() * inputs.x.shape[:2].numel()
    return Method(lambda: torch.mm(a, a, out=result), share=2 * size**3 / flop)


def _at_width(device: torch.device, rows: int, steps: int, width: int) -> Case:
    dtype = BF16 if device.type == "cuda" else FP32
    inputs = run.Inputs.random(Shape(dtype, rows, steps, 1, width), device)
    methods = {
        "lswm": partial(run.ours, inputs),
        "reference loop": partial(run.reference_loop, inputs, 16),
    }
    title = f"B = {rows}, T = {steps}"
    return Case(f"width {width}, {title}", methods, steps, (f"{title}, against width", width))


def _single_step(device: torch.device) -> Case:
    layer, cell = LSWM(128, init="published", device=device), nn.LSTMCell(128, 128, device=device)
    for module in (layer, cell):
        module.requires_grad_(False)
    x, parameters = torch.randn(1, 1, 128, device=device), list(layer.parameters())
    (_, state), (_, layer_state), cell_state = lswm(x, *parameters), layer(x), cell(x[0])
    exact = lswm(
        *[t.double() for t in (x, *parameters)], [f.double() for f in state], backend="reference"
    )

    def ours(call: Callable[[], tuple]) -> Method:
        return Method(call, relative_error(call()[0], exact[0]), limit=1e-5)

    methods = {
        "lswm": partial(ours, partial(lswm, x, *parameters, state)),
        "LSWM": partial(ours, partial(layer, x, layer_state)),
        "nn.LSTMCell": lambda: Method(partial(cell, x[0], cell_state)),
    }
    return Case("one inference step, width 128, B = 1", methods)
