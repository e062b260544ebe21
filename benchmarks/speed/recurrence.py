"""The recurrence at the headline shapes and over widths, and a single step."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from benchmarks.speed import Planned
from lswm_kernels import LSWM, lswm
from lswm_kernels._core.tensors import relative_error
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
    "smoke": (2, 4, (1, 16)),
    "cpu": (32, 64, (1, 16, 64, 256, 1024)),
    "cuda": (16, 128, (1, 16, 64, 256, 1024, 4096)),
}
# The default layer, both ways with lengths, and then with TF32.
_LAYERS = {
    "smoke": (Shape(FP32, 2, 8, 1, 16), Shape(FP32, 2, 8, 1, 16)),
    "cpu": (Shape(FP32, 16, 256, 1, 128), None),
    "cuda": (Shape(BF16, 64, 512, 1, 256), Shape(FP32, 128, 512, 1, 1024)),
}
_SINGLE_STEP = "one inference step, width 128, B = 1"


def cases(device: torch.device, smoke: bool) -> Iterator[Planned]:
    kind = "smoke" if smoke else device.type
    for index, shape in enumerate(_SHAPES[kind]):
        for backward in (True,) if kind == "cuda" and index > 0 else (True, False):
            prepare = partial(_beside_rivals, shape, device, backward)
            headline = _headline(shape, backward, grouped=device.type == "cpu")
            yield Planned(run.case_name(shape, backward), prepare, None, headline)
    builders = {"both ways with lengths": run.both_ways, "with TF32": run.with_tf32}
    for (name, build), sizes in zip(builders.items(), _LAYERS[kind], strict=True):
        if sizes is not None:
            yield Planned(f"{sizes}, {name}", partial(_of_the_layer, build, sizes, device))
    yield Planned(_SINGLE_STEP, partial(_single_step, device))
    rows, steps, widths = _SWEEPS[kind]
    for width in widths:
        shape = Shape(_SHAPES[kind][0].dtype, rows, steps, 1, width)
        curve = f"B = {rows}, T = {steps}, against width", width
        yield Planned(str(shape), partial(_on_the_curve, shape, device), curve)
    if kind == "cuda":  # last, so that a slow build costs no other case its time
        for shape in _SHAPES[kind][:2]:
            prepare = partial(_beside_built_rivals, shape, device)
            yield Planned(f"{shape}, beside built rivals", prepare)


def _headline(shape: Shape, backward: bool, grouped: bool) -> Headline:
    dtype, rows, _, heads, width = shape
    sizes = f"width {width}" if heads == 1 else f"{heads} heads of {width}"
    work = "training" if backward else "inference"
    label = f"lswm {work}, {sizes}, B = {rows}{', bf16' if dtype == BF16 else ''}"
    rivals = ("nn.LSTM", "nn.GRU", "reference loop", "loop under a CUDA graph")
    return Headline(f"lswm {work}" if grouped else label, "lswm", rivals)


def _beside_rivals(shape: Shape, device: torch.device, backward: bool = True) -> Case:
    return run.beside_rivals(run.Inputs.random(shape, device, backward))


def _of_the_layer(build: Callable[[run.Inputs], Case], shape: Shape, device: torch.device) -> Case:
    return build(run.Inputs.random(shape, device))


def _on_the_curve(shape: Shape, device: torch.device) -> Case:
    case = _beside_rivals(shape, device)
    methods = {name: case.methods[name] for name in ("lswm", "nn.LSTM", "reference loop")}
    return replace(case, methods=methods, ours=1)


def _beside_built_rivals(shape: Shape, device: torch.device) -> Case:
    inputs = run.Inputs.random(shape, device)
    methods = {"lswm": partial(run.ours, inputs), **run.rivals_to_build(inputs, compiled=True)}
    return Case(str(shape), methods, shape.steps)


def _single_step(device: torch.device) -> Case:
    layer = LSWM(128, device=device).requires_grad_(False)
    cell = nn.LSTMCell(128, 128, device=device).requires_grad_(False)
    x = torch.randn(1, 1, 128, device=device)
    inputs = run.Inputs.of(x, layer)
    wide, wide_layer = inputs.double(), copy.deepcopy(layer).double()
    wide_layer.backend = "reference"

    def ours(call: Callable[..., tuple], exact_call: Callable[..., tuple]) -> Method:
        _, state = call()
        exact, _ = exact_call([field.double() for field in state])
        return Method(partial(call, state), relative_error(call(state)[0], exact), limit=1e-5)

    bare = partial(lswm, inputs.x, inputs.weight, inputs.bias)
    exact_bare = partial(lswm, wide.x, wide.weight, wide.bias, backend="reference")
    methods = {
        "lswm": partial(ours, bare, exact_bare),
        "LSWM, the whole layer": partial(ours, partial(layer, x), partial(wide_layer, x.double())),
        "nn.LSTMCell": lambda: Method(partial(cell, x[0], cell(x[0]))),
    }
    return Case(_SINGLE_STEP, methods, ours=2)
