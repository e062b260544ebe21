"""Which launch plan runs a call on a GPU: a forced one, the fastest measured, or the estimate's."""

import contextlib
import functools
import json
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from lswm_kernels.runtime import cache, devices, self_test, switches

_OPERATORS = ("lswm", "fft_conv")
_ESTIMATE = "estimate"  # in LSWM_KERNELS_PLAN, this ignores every measurement
_SHORTLIST = 4  # plans of the first backend are timed, and half as many of each other backend
_SAMPLES, _CALLS_IN_A_SAMPLE = 5, 3
_MOST_CHOICES = 4096  # that a process remembers, since shapes can vary without end


class Task(Protocol):
    """One direction of an operator's call on a GPU."""

    operator: str
    device: torch.device

    @property
    def problem(self) -> Hashable:
        """What the best plan depends on. Its str is for people, and its repr names the timings."""

    def plans(self, backend: str) -> Mapping[str, Any]:
        """By name, with the estimate's choice first."""

    def run(self, backend: str, plan: Any) -> Any:
        """Raises `self_test.Failure` for an unsound kernel. Each run replaces every output."""

    def timed(self, backend: str, plan: Any) -> Callable[[], object] | None:
        """Enough of `run` to rank plans by; None if a time would say nothing."""


class Choice(NamedTuple):
    backend: str
    plan: str
    source: str  # "forced", "measured" or "estimated"


Timings = dict[str, float]  # seconds, by a plan's full name

_choices: dict[Hashable, Choice] = {}
_measurements: dict[Hashable, Timings] | None = None  # by problem, within `measuring`


def full_name(task: Task, backend: str, plan: str) -> str:
    """As the switches print and take it."""
    return f"{task.operator}:{backend}:{plan}"


def choose(task: Task, backends: tuple[str, ...]) -> Choice:
    """`backends` can all run the task, and the first is expected to be the fastest."""
    forced, printing = switches.forced_plans(), switches.print_plans()
    if _measurements is not None:
        forced = ()
    wants_timing = torch.backends.cudnn.benchmark or _measurements is not None
    timing = wants_timing and not devices.is_capturing(task.device)
    # A graph that is being captured must get the plan that its warm-up chose.
    key = task.problem, backends, forced, printing, wants_timing
    if (choice := _choices.get(key)) is None:
        choice = _forced(task, backends, forced) or _fastest(task, backends, forced, timing)
        if len(_choices) >= _MOST_CHOICES:
            _choices.clear()
        if timing == wants_timing:
            _choices[key] = choice
        if printing:
            name = full_name(task, choice.backend, choice.plan)
            print(f"lswm_kernels: {task.problem}: {name} ({choice.source})", file=sys.stderr)
    return choice


@contextlib.contextmanager
def measuring() -> Iterator[dict[Hashable, Timings]]:
    """Within this, each problem's plans are timed anew. Yields the timings, as they come."""
    global _measurements
    _choices.clear()
    _measurements = {}
    try:
        yield _measurements
    finally:
        _measurements = None
        _choices.clear()


def _candidates(task: Task, backends: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Each backend and plan, by full name."""
    return {full_name(task, b, plan): (b, plan) for b in backends for plan in task.plans(b)}


def _forced(task: Task, backends: tuple[str, ...], forced: tuple[str, ...]) -> Choice | None:
    for name in forced:
        if name != _ESTIMATE and name.partition(":")[0] not in _OPERATORS:
            raise ValueError(
                f"LSWM_KERNELS_PLAN takes {_ESTIMATE!r}, or plans as LSWM_KERNELS_PRINT_PLANS=1 "
                f"prints them, such as 'lswm:cuda:grid32x8'; got {name!r}"
            )
    if not (wanted := [name for name in forced if name.startswith(f"{task.operator}:")]):
        return None
    candidates = _candidates(task, backends)
    for name in wanted:
        if name in candidates:
            return Choice(*candidates[name], "forced")
    raise ValueError(
        f"LSWM_KERNELS_PLAN names {', '.join(wanted)}, but {task.problem} can run only as "
        + ", ".join(candidates)
    )


def _fastest(
    task: Task, backends: tuple[str, ...], forced: tuple[str, ...], timing: bool
) -> Choice:
    estimated = Choice(backends[0], next(iter(task.plans(backends[0]))), "estimated")
    if _ESTIMATE in forced:
        return estimated
    key = cache.key_of("timings", task.problem, cache.source_digest())
    timings: Timings = json.loads(cache.read(key) or "{}")
    if timing:
        shortlist = _shortlist(task, backends)
        if _measurements is not None or not timings.keys() >= shortlist.keys():
            fresh = {name: _seconds(name, run, task.device) for name, run in shortlist.items()}
            timings |= fresh
            if fresh:
                cache.write(key, json.dumps(timings).encode())
            if _measurements is not None:
                _measurements[task.problem] = fresh
    # Timings that were taken for another named backend do not show that it beats this one.
    if full_name(task, estimated.backend, estimated.plan) not in timings:
        return estimated
    candidates = _candidates(task, backends)
    winner = min((name for name in candidates if name in timings), key=timings.__getitem__)
    return Choice(*candidates[winner], "measured") if timings[winner] < math.inf else estimated


def _shortlist(task: Task, backends: tuple[str, ...]) -> dict[str, Callable[[], object]]:
    runs = {}
    for rank, backend in enumerate(backends):
        for name, plan in [*task.plans(backend).items()][: _SHORTLIST // (2 if rank else 1)]:
            if run := task.timed(backend, plan):
                runs[full_name(task, backend, name)] = run
    return runs


def _seconds(name: str, run: Callable[[], object], device: torch.device) -> float:
    """Infinite for a plan that cannot serve the call."""
    try:
        run()  # compiles and tests the kernels
        sample = functools.partial(devices.seconds, run, _CALLS_IN_A_SAMPLE, device)
        return statistics.median(sample() for _ in range(_SAMPLES))
    except self_test.Failure as failure:
        warnings.warn(f"{name} is left out, because {failure}", stacklevel=2)
    except torch.OutOfMemoryError:
        pass
    return math.inf
