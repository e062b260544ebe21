"""Which backend runs a call, and which takes over if a GPU kernel fails its self-test."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lswm_kernels._core import tuning
from lswm_kernels._core.checks import check_choice
from lswm_kernels.runtime import devices, self_test

REFERENCE = "reference"
TORCH = "torch"  # each operator's last backend, which takes any call on any device


class Registry(NamedTuple):
    """An operator's backends. A call's `size` is its width or its length."""

    operator: str
    modules: Mapping[str, Any]  # by name; each has `unsupported(device, dtype, size)`
    on_gpu: tuple[str, ...]  # the names of those with GPU kernels, fastest first
    torch_is_slow: bool = False

    @property
    def choices(self) -> tuple[str | None, ...]:
        """What a `backend` argument may be."""
        return None, REFERENCE, *self.modules

    def choose(
        self, requested: str | None, device: torch.device, dtype: torch.dtype, size: int
    ) -> str:
        """The backend that runs a call, unless a measurement or a self-test objects."""
        if requested == REFERENCE:
            return requested
        return self.usable(requested, device, dtype, size)[0]

    def usable(
        self, requested: str | None, device: torch.device, dtype: torch.dtype, size: int
    ) -> tuple[str, ...]:
        """The requested backend alone, or else all that can run the call, fastest first."""
        if requested is not None:
            if requested not in self.modules:
                check_choice("backend", requested, self.choices)
            if reason := self.modules[requested].unsupported(device, dtype, size):
                raise RuntimeError(f'{self.operator} cannot use backend="{requested}": {reason}')
            return (requested,)
        usable: list[str] = []
        passed_over: dict[str, str] = {}
        for name in self.on_gpu if devices.gpu_limits(device) else ("cpu",):
            if (reason := self.modules[name].unsupported(device, dtype, size)) is None:
                usable.append(name)
            elif not usable:
                passed_over[name] = reason
        usable.append(TORCH)
        if passed_over:
            self._explain(usable[0], passed_over)
        return tuple(usable)

    def _explain(self, chosen: str, passed_over: dict[str, str]) -> None:
        """Warns of a reason that the user can mend, and of any if only a slow loop is left."""
        reasons = "; ".join(f"{name}: {reason}" for name, reason in passed_over.items())
        if chosen == TORCH and self.torch_is_slow:
            _warn_once(
                f"{self.operator} is falling back to a slow PyTorch loop ({reasons}). "
                f'Pass backend="{TORCH}" to silence this.'
            )
        elif any(isinstance(reason, devices.MissingSoftware) for reason in passed_over.values()):
            _warn_once(f'{self.operator} is using its slower "{chosen}" backend ({reasons})')


def run_on_gpu(task: tuning.Task, backends: tuple[str, ...]) -> Any:
    """Runs the chosen plan. If its kernels are unsound, each other backend gets a turn."""
    choice = tuning.choose(task, backends)
    others = [name for name in backends if name != choice.backend]
    while True:
        plans = task.plans(choice.backend)
        name = choice.plan if choice.plan in plans else next(iter(plans))
        try:
            return task.run(choice.backend, plans[name])
        except self_test.Failure as failure:
            plan = tuning.full_name(task, choice.backend, name)
            fault = f"in {plan}, {failure}"
            if choice.source == "forced" or not others:
                raise RuntimeError(
                    f'{task.operator} cannot use backend="{choice.backend}": {fault}'
                ) from None
        backend = others.pop(0)
        choice = tuning.Choice(backend, next(iter(task.plans(backend))), "estimated")
        _warn_once(f'{task.operator} is using its "{backend}" backend, because {fault}')


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
