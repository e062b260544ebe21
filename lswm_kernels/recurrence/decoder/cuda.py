"""Launches csrc/cuda/decoder/lswm_step.cu, once for each layer."""

import functools

import torch
from torch import Tensor

from lswm_kernels._core.decoder_kernels import ELEMENT_KINDS
from lswm_kernels._core.decoder_weights import PANEL, as_panels
from lswm_kernels.recurrence.decoder import contract
from lswm_kernels.recurrence.decoder.contract import Stack, StackStep
from lswm_kernels.runtime import ceil_div, cuda, devices, self_test

_SHARED_ROWS = 8  # slots that share a block's weights, where one each would overfill the GPU


@functools.cache
def kernel(dtype: torch.dtype, rows: int) -> cuda.Kernel:
    defines = ("ELEMENT", cuda.ELEMENTS[dtype]), ("ROWS", rows)
    shared_memory = 37 * 1024 if rows > 1 else 7 * 1024
    return cuda.Kernel("cuda/decoder/lswm_step.cu", "lswm_step", defines, 256, shared_memory)


def step(x: Tensor, stack: Stack, active: Tensor | None) -> Tensor:
    slots, device = len(x), x.device
    alone = slots == 1 or x.numel() <= PANEL * devices.limits_of(device).multiprocessors
    rows = 1 if alone else _SHARED_ROWS
    trial = functools.partial(_trial, x.dtype, rows, device)
    self_test.require(device, kernel(x.dtype, rows), cuda.compiler.version, trial)
    return _launch(x, stack, active, rows)


def _launch(x: Tensor, stack: Stack, active: Tensor | None, rows: int) -> Tensor:
    state, _, *weights = stack
    slots, (layers, heads, _, width) = len(x), stack.bias.shape
    sizes = ELEMENT_KINDS[x.dtype], slots, layers, heads, width
    teams = ceil_div(slots, rows) * heads
    blocks = 2 * teams * ceil_div(width, PANEL)
    fresh = state.new_empty(slots, 5, heads * width)
    for layer, counters in enumerate(x.new_zeros(layers, 1 + teams, dtype=torch.int32)):
        arguments = StackStep(*sizes, x, active, torch.empty_like(x), state, *weights)
        cuda.launch(kernel(x.dtype, rows), x.device, blocks, arguments, layer, fresh, counters)
        x = arguments.y
    return x


def _trial(dtype: torch.dtype, rows: int, device: torch.device) -> self_test.Trial:
    """Two layers and heads. The last round of a product, panel and group of slots are partial."""
    slots, heads, width = (2, 2, 260) if rows == 1 else (rows + 2, 2, 132)
    generator = torch.Generator("cpu").manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    x = normal(slots, heads * width).to(dtype)
    weight = (normal(2, heads, 6, width, width) / width**0.5).to(dtype)
    state, bias = normal(slots, 2, 5, heads * width), normal(2, heads, 6, width) / 2
    factors = state.new_tensor([[3, 0.7, 1, 0], [1, 0, 4, 2]])
    stack = Stack(state, weight, as_panels(weight), bias, factors)
    active = torch.arange(slots, device="cpu") != 0

    def run() -> dict[str, Tensor]:
        placed = Stack(*(tensor.to(device, copy=True) for tensor in stack))
        return {"y": _launch(x.to(device), placed, active.to(device), rows), "state": placed.state}

    wide = Stack(*(tensor.double() for tensor in stack))
    exact = {"y": contract.step(x.double(), wide, active, "reference"), "state": wide.state}
    return self_test.Trial(run, exact, dict.fromkeys(exact, max(1e-5, torch.finfo(dtype).eps)))
