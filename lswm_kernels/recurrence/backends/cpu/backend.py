"""Turns calls into the arguments of the kernels in csrc/cpu/recurrence."""

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.cpu.arguments import (
    BackwardArguments,
    ForwardArguments,
    Sweep,
    sequence,
)
from lswm_kernels.recurrence.backends.cpu.plan import plan
from lswm_kernels.recurrence.call import SAVED_FIELDS, Backward, Forward, Gradients
from lswm_kernels.runtime import cpu, structs

_TILE_ROWS = 6  # of a register tile in csrc/cpu/recurrence/products.h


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
        sequence(call.x),
        sequence(call.control),
        sequence(call.saved),
    )
    return sweep, threaded
