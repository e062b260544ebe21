"""Hands a sweep on a GPU to `dispatch`, which chooses among the backends and their plans.

These backends all save the same values, so a backward need not run where its forward did.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core import dispatch
from lswm_kernels.recurrence.backends import cuda, passes, torch_loop, triton
from lswm_kernels.recurrence.backends.contract import Backward, Forward, Gradients, allows_tf32
from lswm_kernels.runtime import devices

KERNELS: dict[str, Any] = {"cuda": cuda, "triton": triton}  # fastest first
# From this many steps on, the work that is done once a sweep no longer decides among plans.
_MANY_STEPS, _MOST_TIMED_STEPS = 256, 1024


class OnGpu(NamedTuple):
    """A `Backend` that uses any of the named ones."""

    names: tuple[str, ...]
    operands: torch.dtype

    def forward(self, call: Forward) -> Tensor:
        call = passes.with_operand(call, self.operands)
        return dispatch.run_on_gpu(_Task("forward", call), self.names)

    def backward(self, call: Backward) -> Gradients:
        return dispatch.run_on_gpu(_Task("backward", call), self.names)

    def concurrent_rows(
        self, device: torch.device, dtype: torch.dtype, heads: int, width: int
    ) -> int:
        return KERNELS[self.names[0]].concurrent_rows(device, dtype, heads, width)

    def saved_state(self, saved: Tensor, heads: int, width: int) -> Tensor:
        return torch_loop.saved_state(saved, heads, width)


class _Problem(NamedTuple):
    direction: str
    dtype: torch.dtype
    tf32: bool
    rows: int
    steps: int  # rounded up to a power of two, and at most _MANY_STEPS
    heads: int
    width: int
    limits: devices.GpuLimits

    def __str__(self) -> str:
        dtype = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        steps = f"over {self.steps // 2}" if self.steps == _MANY_STEPS else f"up to {self.steps}"
        return (
            f"lswm {self.direction}, {dtype}, B = {self.rows}, T {steps}, "
            f"{self.heads} × width {self.width}"
        )


class _Task:
    """See `tuning.Task`."""

    operator = "lswm"

    def __init__(self, direction: str, call: Forward | Backward) -> None:
        (rows, steps, heads, width), dtype = call.sizes, call.operand.dtype
        self.call, self.device = call, call.operand.device
        tf32 = allows_tf32(dtype)
        steps = min(_MANY_STEPS, 1 << (steps - 1).bit_length())
        limits = devices.share_of(self.device, fits=lambda _: True)
        self.problem = _Problem(direction, dtype, tf32, rows, steps, heads, width, limits)

    def plans(self, backend: str) -> Mapping[str, Any]:
        return {"loop": None} if backend == dispatch.TORCH else KERNELS[backend].plans(self.call)

    def run(self, backend: str, plan: Any) -> Any:
        return self._sweep(backend, plan, self.call)

    def timed(self, backend: str, plan: Any) -> Callable[[], object] | None:
        if backend == dispatch.TORCH:  # it never wins, and would take the longest to time
            return None
        return functools.partial(
            self._sweep, backend, plan, self.call.over(slice(_MOST_TIMED_STEPS))
        )

    def _sweep(self, backend: str, plan: Any, call: Any) -> Any:
        """Only the CUDA kernels apply the scales and the reversal themselves."""
        direction = self.problem.direction

        def sweep(call: Any) -> Any:
            if backend == dispatch.TORCH:
                return getattr(torch_loop, direction)(call)
            return getattr(KERNELS[backend], direction)(call, plan)

        return sweep(call) if backend == "cuda" else getattr(passes, direction)(sweep, call)
