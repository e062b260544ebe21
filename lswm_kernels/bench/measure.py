"""Checks the methods of a case, then times them in turns, so that drift touches all alike."""

import ctypes
import gc
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lswm_kernels.runtime import devices

_SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are repeated within one sample
_LONGEST_WARM_UP = 0.25  # seconds
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 15
_WRONG = "wrong"


@dataclass(frozen=True)
class Method:
    """One way to do a case's work: ours, or a baseline."""

    run: Callable[[], object]
    error: float | None = None  # relative; None for one that computes another function
    limit: float = float("inf")  # beyond this error it is reported as wrong, and not timed
    share: float = 1.0  # of the case's work that `run` does; times are scaled up to the whole
    note: str = ""


class Headline(NamedTuple):
    """A case's bar in the README's plot: one of our methods against the fastest of some others."""

    label: str
    ours: str
    rivals: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    """Several ways to do one piece of work. Ours come first, and ratios are to the very first.

    A method's builder that raises ImportError is listed as not installed. Those that are slow to
    build go last.
    """

    name: str
    methods: dict[str, Callable[[], Method]]
    steps: int = 1  # times are given per step
    curve: tuple[str, int] | None = None  # (title, x): cases with one title share a log-log plot
    headline: Headline | None = None
    ours: int = 1  # how many of the methods; a failure of any of these fails the run


@contextmanager
def fair_conditions() -> Iterator[None]:
    """Enter it before torch starts its threads, which inherit the handling of denormals."""
    precision, cudnn_tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    # With TF32, an fp32 result would fail its check, and cuDNN would do less work than we do.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_flush_denormal(True)  # they would slow only the rivals
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(precision)


def measure(
    case: Case,
    device: torch.device,
    seconds: float,
    store: Callable[[dict[str, Any]], object] = lambda measured: None,
) -> dict[str, Any]:
    """Each method gets about `seconds`. One that fails is recorded, and the rest go on.

    A rival's build may outlast a time limit. So ours are timed alone before any rival is built,
    and after each method `store` gets the results so far.
    """
    results: dict[str, dict[str, Any]] = {}
    measured = {key: getattr(case, key) for key in ("name", "steps", "curve", "headline")}
    measured["results"] = results
    ready: dict[str, tuple[Method, float]] = {}

    def time_in_turns(seconds: float) -> None:
        for name, samples in _samples(ready, device, seconds).items():
            results[name] |= _summary(samples, ready[name][0], case)
        store(measured)

    for index, (name, build) in enumerate(case.methods.items()):
        if index == case.ours:
            time_in_turns(0)
        try:
            method = build()
            results[name] = {"error": _finite(method.error), "note": method.note}
            if method.error is None or method.error <= method.limit:
                method.run()  # compiles, and fills caches
                results[name]["peak_bytes"], once = _peak_memory_and_time(method.run, device)
                results[name] |= _summary([once], method, case)
                ready[name] = (method, once)
            else:
                results[name]["failure"] = f"{_WRONG}: its error is above {method.limit:.1e}"
        except ImportError:
            results[name] = {"absent": "not installed"}
        except Exception as error:
            results[name] = {"failure": f"{type(error).__name__}: {error}"[:400]}
        results[name]["ours"] = index < case.ours
        store(measured)
    time_in_turns(seconds)
    return measured


def _samples(
    ready: dict[str, tuple[Method, float]], device: torch.device, seconds: float
) -> dict[str, list[float]]:
    """`ready` holds each method, with the time of one call."""
    samples: dict[str, list[float]] = {name: [] for name in ready}
    for turn in range(_MOST_SAMPLES):
        for name, (method, once) in ready.items():
            repeats = int(_SHORTEST_SAMPLE / once) + 1
            if turn < _FEWEST_SAMPLES or sum(samples[name]) * repeats < seconds:
                if once < _LONGEST_WARM_UP:
                    method.run()  # or it would pay for the state in which another left the memory
                samples[name].append(devices.seconds(method.run, repeats, device))
    return samples


def _summary(samples: list[float], method: Method, case: Case) -> dict[str, float]:
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75]).tolist()
    return {
        "seconds": median / method.share / case.steps,
        "spread": (high - low) / median,
        "samples": len(samples),
        "share": method.share,
    }


def _finite(error: float | None) -> float | None:
    """JSON has no infinity."""
    return error if error is None or math.isfinite(error) else sys.float_info.max


def our_failure(measured: dict[str, Any]) -> str | None:
    """Why a case fails: each method of ours that was not timed, and any method that was wrong."""
    reasons = []
    for name, result in measured["results"].items():
        reason = result.get("failure", result.get("absent"))
        if reason and (result["ours"] or reason.startswith(_WRONG)):
            reasons.append(f"{reason} ({name})")
    return "; ".join(reasons) or None


def _peak_memory_and_time(
    run: Callable[[], object], device: torch.device
) -> tuple[int | None, float]:
    """Memory above what was in use before: the allocator's on a GPU, resident pages on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        seconds = devices.seconds(run, 1, device)
        return torch.cuda.max_memory_allocated(device) - before, seconds
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would be reused, and not counted
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:  # both need Linux
        return None, devices.seconds(run, 1, device)
    before = _peak_resident_bytes()
    seconds = devices.seconds(run, 1, device)
    return max(0, _peak_resident_bytes() - before), seconds


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
