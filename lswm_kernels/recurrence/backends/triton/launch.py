"""What the launches of the two sweeps share."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from triton import OutOfResources

from lswm_kernels._torch_compat import assert_on_device
from lswm_kernels.recurrence.backends.triton.kernels import barrier, tiles
from lswm_kernels.recurrence.backends.triton.plan import Arithmetic, Plan, Tiling, plan, shortlist
from lswm_kernels.runtime.devices import GpuLimits

# Left to itself, ptxas may settle for 64 registers, or move loads up until it spills.
_PTXAS_OPTIONS = {"maxnreg": 255, "ptx_options": "--register-usage-level=0"}


def sweep(
    kernel: Any,
    limits: GpuLimits,
    arithmetic: Arithmetic,
    weight: Tensor,
    features: dict[str, Tensor | None],
    *,
    saved: Tensor | None,
    control: Tensor | None,
    **arguments: Any,
) -> None:
    """Plans and launches a kernel. `features` holds x and y, or dy and dx, by name.

    A tiling has one kernel for all widths, strides and options. Only where a head stays on chip
    is a step short enough to deserve a second, the plain one: for aligned sequences and no options.
    """
    like = features["x"] if saved is None else saved
    assert like is not None
    (batch, steps, _), (heads, _, width, _) = like.shape, weight.shape
    has_options = control is not None or arguments.get("grad_clip", math.inf) != math.inf
    may_be_plain = not has_options and _aligned(width, features.values())
    arguments |= {"batch": batch, "steps": steps, "heads": heads}
    arguments |= _with_strides("saved", saved, 8, like, like.dtype)
    arguments |= _with_strides("control", control, 1, like, torch.uint8)
    while True:
        chosen = plan(limits, arithmetic, batch, heads, width)
        plain = may_be_plain and not chosen.tiling.exchanges
        # The kernel multiplies these by the unit again, which shows Triton that it can vectorise.
        unit = tiles.unit(plain)
        arguments |= {"width": width // unit, "PLAIN": plain}
        for name, sequence in features.items():
            arguments |= _with_strides(name, sequence, unit, like, like.dtype)
        try:
            with torch.cuda.device_of(like):
                padded = _padded(weight, like.dtype, chosen.tiling)
                return _launch(kernel, limits, chosen, padded, arguments)
        except OutOfResources:
            # Another release of Triton may need more shared memory than the plan allows for.
            limits = dataclasses.replace(limits, shared_memory=chosen.tiling.shared_memory - 1)
            if not shortlist(limits, arithmetic, heads, width):
                raise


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


def _aligned(width: int, sequences: Iterable[Tensor | None]) -> bool:
    given = [sequence for sequence in sequences if sequence is not None]
    strides = [stride for sequence in given for stride in sequence.stride()[:2]]
    return math.gcd(width, *strides) % 8 == 0 and all(s.data_ptr() % 16 == 0 for s in given)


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
