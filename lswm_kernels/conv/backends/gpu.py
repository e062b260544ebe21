"""Hands a call on a GPU to `dispatch`, which chooses among the backends and their plans."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core import dispatch
from lswm_kernels.conv.backends import cuda, torch_fft
from lswm_kernels.conv.backends.contract import Call, Gradients, is_channel_last
from lswm_kernels.runtime import devices


class OnGpu(NamedTuple):
    """`Sweeps` that use any of these backends."""

    names: tuple[str, ...]

    def forward(self, call: Call, y: Tensor) -> None:
        dispatch.run_on_gpu(_Task("forward", call, y), self.names)

    def backward(self, call: Call, dy: Tensor, gradients: Gradients) -> None:
        dispatch.run_on_gpu(_Task("backward", call, dy, gradients), self.names)


class _Problem(NamedTuple):
    direction: str
    dtype: torch.dtype
    shape: torch.Size
    kernel: torch.Size
    reverse_taps: int
    circular: bool
    packed: bool
    channel_last: bool
    limits: devices.GpuLimits

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        facts = [
            f"fft_conv {self.direction}",
            dtype,
            f"u {[*self.shape]}",
            f"kernel {[*self.kernel]}",
        ]
        facts += [f"{self.reverse_taps} reverse taps"] * bool(self.reverse_taps)
        facts += ["circular"] * self.circular + ["packed"] * self.packed
        return ", ".join(facts + ["channel-last"] * self.channel_last)


class _Task:
    """See `tuning.Task`."""

    operator = "fft_conv"

    def __init__(self, direction: str, call: Call, *arguments: Any) -> None:
        self.call, self.arguments, self.device = call, arguments, call.u.device
        self.problem = _Problem(
            direction,
            call.u.dtype,
            call.u.shape,
            call.kernel.shape,
            call.lookahead,
            call.circular,
            packed=call.resets is not None,
            channel_last=is_channel_last(call.u),
            limits=devices.limits_of(self.device),
        )

    def plans(self, backend: str) -> Mapping[str, Any]:
        if backend == dispatch.TORCH:
            return {"fft": None}
        return cuda.plans(self.call, self.problem.direction == "backward")

    def run(self, backend: str, plan: Any) -> None:
        if backend == dispatch.TORCH:
            getattr(torch_fft, self.problem.direction)(self.call, *self.arguments)
        else:
            getattr(cuda, self.problem.direction)(self.call, *self.arguments, plan)

    def timed(self, backend: str, plan: Any) -> Callable[[], object] | None:
        # The time of a packed call follows its documents, which change from call to call.
        return None if self.problem.packed else functools.partial(self.run, backend, plan)
