"""Turns calls into the arguments of the kernels in csrc/cpu/recurrence. See docs/cpu.md."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import SAVED_FIELDS, Backward, Forward, Gradients
from lswm_kernels.runtime import ceil_div, cpu, structs

_TILE_ROWS = 6  # of a register tile in csrc/cpu/recurrence/products.h


# Costs are in multiply-adds per matrix: one row of width d costs d² a step. Those of a crew, whose
# threads pass each step's values between their caches, were measured on an Ice Lake Xeon.
_CREW_PER_STEP, _CREW_PER_ROW = 8192, 5120
_WAKING_THREADS = 8 * 128**2
_FEATURES_PER_THREAD = 64  # the widest register tile


class Plan(NamedTuple):
    """The first three fields are LswmSweep's in csrc/cpu/recurrence/lswm.h."""

    row_groups: int
    crew_size: int
    pack_weights: bool
    threaded: bool


def _rows_that_hide_weight_loads(width: int) -> int:
    """With fewer rows than this, a step waits for its weights, from L2, L3 or memory."""
    return 2 if width <= 128 else 4 if width <= 768 else 12


@functools.lru_cache(maxsize=256)
def plan(rows: int, steps: int, heads: int, width: int, threads: int) -> Plan:
    """How a sweep is shared among threads."""
    # Packing costs d² once, and reading unpacked weights an extra d for each row and step.
    pack_weights = 8 * rows * steps >= width

    def step_cost(rows: int) -> int:
        return max(rows, _rows_that_hide_weight_loads(width)) * width**2

    if threads == 1 or steps * heads * step_cost(rows) < _WAKING_THREADS:
        return Plan(1, 1, pack_weights, threaded=False)

    def cost_in_groups(groups: int) -> int:
        return ceil_div(heads * groups, threads) * step_cost(ceil_div(rows, groups))

    groups = min(range(1, min(rows, threads) + 1), key=cost_in_groups)
    crew_size = min(threads, ceil_div(width, _FEATURES_PER_THREAD))
    cost_in_crew = heads * (step_cost(rows) // crew_size + _CREW_PER_STEP + rows * _CREW_PER_ROW)
    # Each group has its own copy of the weight's gradient, so a near tie goes to the crew.
    if cost_in_crew < cost_in_groups(groups) * (1.1 if width >= 512 and groups > 1 else 1):
        return Plan(1, crew_size, pack_weights, threaded=True)
    return Plan(groups, 1, pack_weights, threaded=True)


# The structs of csrc/cpu/recurrence/lswm.h, field for field. A test holds the two together.
class Sequence(NamedTuple):
    data: Tensor | None
    row_stride: int
    step_stride: int


_ABSENT = Sequence(None, 0, 0)


def sequence(tensor: Tensor | None) -> Sequence:
    if tensor is None:
        return _ABSENT
    strides = tensor.stride()
    return Sequence(tensor, strides[0], strides[1])


class Sweep(NamedTuple):
    rows: int
    steps: int
    heads: int
    width: int
    element_size: int
    row_groups: int
    crew_size: int
    pack_weights: bool
    weight: Tensor
    state: Tensor
    input_scale: Tensor | None
    output_gain: Tensor | None
    reversed_heads: int
    lengths: Tensor | None
    x_heads: int
    x: Sequence
    control: Sequence
    saved: Sequence


class ForwardArguments(NamedTuple):
    sweep: Sweep
    bias: Tensor
    y: Sequence
    final_state: Tensor


class BackwardArguments(NamedTuple):
    sweep: Sweep
    dfinal_state: Tensor
    dy: Sequence
    dx: Sequence
    dstate: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    grad_clip: float


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    if device.type != "cpu":
        return f"it needs tensors on the CPU, got {device}"
    return cpu.unavailable()


def saved_state(saved: Tensor, heads: int, width: int) -> Tensor:
    """Each field holds a step's D features."""
    return saved.unflatten(-1, (SAVED_FIELDS, -1))[..., :4, :]


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    # Above width 128 the threads share each step, and so the loading of its weights.
    if width > 128:
        return 2 * _TILE_ROWS
    return max(torch.get_num_threads() // heads, 1) * _TILE_ROWS


def forward(call: Forward) -> Tensor:
    sweep, threaded = _sweep(call)
    final_state = torch.empty_like(call.state)
    arguments = ForwardArguments(sweep, call.bias, sequence(call.y), final_state)
    cpu.call("lswm_forward", structs.pack(arguments), threaded=threaded)
    return final_state


def backward(call: Backward) -> Gradients:
    sweep, threaded = _sweep(call)
    wanted = (call.state, call.weight, call.bias) if call.parameter_gradients else (call.state,)
    gradients = Gradients(*map(torch.empty_like, wanted))
    arguments = BackwardArguments(
        sweep=sweep,
        dfinal_state=call.dstate,
        dy=sequence(call.dy),
        dx=sequence(call.dx),
        dstate=gradients.state,
        dweight=gradients.weight,
        dbias=gradients.bias,
        grad_clip=call.clip_limit,
    )
    cpu.call("lswm_backward", structs.pack(arguments), threaded=threaded)
    return gradients


def _sweep(call: Forward | Backward) -> tuple[Sweep, bool]:
    """What both directions pass, and whether to run on several threads."""
    sizes = call.sizes
    row_groups, crew_size, pack_weights, threaded = plan(*sizes, torch.get_num_threads())
    sweep = Sweep(
        *sizes,
        call.weight.itemsize,
        row_groups,
        crew_size,
        pack_weights,
        call.weight,
        call.state,
        call.input_scale,
        call.output_gain,
        call.reversed_heads,
        call.lengths,
        call.x.shape[2] // sizes[3] if call.reversed_heads and call.x is not None else sizes[2],
        sequence(call.x),
        sequence(call.control),
        sequence(call.saved),
    )
    return sweep, threaded
