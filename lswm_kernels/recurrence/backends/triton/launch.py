"""Turns a call and its plan into the launch of a Triton kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.compat import assert_on_device
from lswm_kernels.recurrence.backends.contract import Backward, Forward, Gradients
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.backends.triton.kernels import barrier, tiles
from lswm_kernels.recurrence.backends.triton.kernels.backward import lswm_backward
from lswm_kernels.recurrence.backends.triton.kernels.forward import lswm_forward
from lswm_kernels.recurrence.backends.triton.plan import Plan, Tiling
from lswm_kernels.runtime.devices import GpuLimits

# Left to itself, ptxas may settle for 64 registers, or move loads up until it spills.
_PTXAS_OPTIONS = {"maxnreg": 255, "ptx_options": "--register-usage-level=0"}


def is_plain(call: Forward | Backward) -> bool:
    """Whether the call has aligned sequences and no options.

    A tiling has one kernel for all widths, strides and options. Only where a head stays on chip
    is a step short enough to deserve a second kernel, for plain calls.
    """
    if call.control is not None or (isinstance(call, Backward) and call.grad_clip is not None):
        return False
    given = [sequence for sequence in _features(call).values() if sequence is not None]
    strides = [stride for sequence in given for stride in sequence.stride()[:2]]
    aligned = all(sequence.data_ptr() % 16 == 0 for sequence in given)
    return aligned and math.gcd(call.sizes.width, *strides) % 8 == 0


def sweep(call: Forward | Backward, limits: GpuLimits, chosen: Plan, plain: bool) -> Any:
    """Returns what the backend's `forward` or `backward` does."""
    (rows, steps, heads, width), like = call.sizes, call.operand
    # The kernel multiplies by the unit again, which shows Triton that it can vectorise.
    unit = tiles.unit(plain)
    arguments: dict[str, Any] = {
        "batch": rows,
        "steps": steps,
        "heads": heads,
        "width": width // unit,
    }
    arguments |= {"first_state": call.state, "PLAIN": plain}
    arguments |= _with_strides("saved", call.saved, 8, like, like.dtype)
    arguments |= _with_strides("control", call.control, 1, like, torch.uint8)
    for name, sequence in _features(call).items():
        arguments |= _with_strides(name, sequence, unit, like, like.dtype)
    weight, end = call.weight.view(heads, 6, width, width), torch.empty_like(call.state)
    with torch.cuda.device_of(like):
        if isinstance(call, Forward):
            arguments |= {"bias": call.bias, "last_state": end}
            _launch(
                lswm_forward, limits, chosen, _padded(weight, like.dtype, chosen.tiling), arguments
            )
            return end
        tape_width = width + -width % 8  # so that the kernel and the GEMMs can move whole vectors
        tape = Tape(call.saved, heads, tape_width) if call.parameter_gradients else None
        arguments |= {
            "tape": tape.planes if tape else like.new_empty(0),
            "tape_length": tape.planes.shape[2] if tape else 0,
            "first_stack": like.new_empty(rows, like.shape[2]),
            "last_dstate": call.dstate,
            "first_dstate": end,
            "grad_clip": call.clip_limit,
        }
        transposed = _padded(weight.mT, like.dtype, chosen.tiling)
        _launch(lswm_backward, limits, chosen, transposed, arguments)
    return Gradients(end, *(tape.gradients(call) if tape else ()))


def _features(call: Forward | Backward) -> dict[str, Tensor | None]:
    if isinstance(call, Forward):
        return {"x": call.x, "y": call.y}
    return {"dy": call.dy, "dx": call.dx}


def _launch(
    kernel: Any,
    limits: GpuLimits,
    chosen: Plan,
    weight: Tensor,
    arguments: dict[str, Any],
) -> None:
    tiling, exchange, counters = chosen.tiling, None, None
    if tiling.exchanges:  # zeros, because no program writes the padding beyond the last part
        exchange = weight.new_zeros(chosen.teams, 6, tiling.rows * weight.shape[-1])
    if tiling.split:
        counters = weight.new_zeros(chosen.teams, barrier.COUNTER_STRIDE.value, dtype=torch.int64)
    kernel[(chosen.programs,)](
        **arguments,
        weight=weight,
        exchange=exchange,
        counters=counters,
        TILING=tiling,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        # The driver then runs all the programs at once, or refuses the launch.
        launch_cooperative_grid=counters is not None,
        enable_fp_fusion=True,  # Triton 3.9 warns unless told, and 3.10 turns it off
        **(_PTXAS_OPTIONS if isinstance(limits.arch, int) else {}),
    )
    if counters is not None:
        assert_on_device(
            counters.max() < barrier.ABANDONED.value,
            "lswm: a Triton program gave up waiting for its team, so the results are invalid",
        )


def _with_strides(
    name: str, sequence: Tensor | None, unit: int, like: Tensor, dtype: torch.dtype
) -> dict[str, Any]:
    """A [B, T, ...] tensor as three kernel arguments: itself, and its two strides in `unit`s."""
    if sequence is None:  # None would be another kernel, and an empty tensor is a null pointer
        sequence = like.new_empty(0, 0, dtype=dtype)
    row, step = sequence.stride()[:2]
    return {name: sequence, f"{name}_row": row // unit, f"{name}_step": step // unit}


def _padded(weight: Tensor, dtype: torch.dtype, tiling: Tiling) -> Tensor:
    """The matrices as the kernel reads them: aligned and whole, so that no load needs a mask."""
    width = weight.shape[-1]
    size = tiling.padded(width)
    if not tiling.depth_first:
        weight = weight.mT
    if size == width and weight.dtype == dtype and weight.is_contiguous():
        return weight if weight.data_ptr() % 16 == 0 else weight.clone()
    allocate = weight.new_empty if size == width else weight.new_zeros
    padded = allocate((*weight.shape[:2], size, size), dtype=dtype)
    padded[..., :width, :width] = weight
    return padded
