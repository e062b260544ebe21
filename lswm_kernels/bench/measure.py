"""Checks the methods of a case, then times them in turns, so that drift touches all alike."""

import ctypes
import gc
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lswm_kernels.runtime.devices import synchronize

_SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are repeated within one sample
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 15


@dataclass(frozen=True)
class Method:
    """One way to do a case's work: ours, or a baseline."""

    run: Callable[[], object]
    error: float | None = None  # relative; None for one that computes another function
    limit: float = float("inf")  # beyond this error it is reported as wrong, and not timed
    share: float = 1.0  # of the case's work that `run` does; times are scaled up to the whole
    note: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    # Ratios are to the first. A builder that raises ImportError is listed as not installed.
    methods: dict[str, Callable[[], Method]]
    steps: int = 1  # times are given per step
    curve: tuple[str, int] | None = None  # (title, x): cases with one title share a log-log plot


def measure(case: Case, device: torch.device, seconds: float) -> dict[str, Any]:
    """Each method gets about `seconds`. One that fails is recorded, and the rest go on."""
    results: dict[str, dict[str, Any]] = {}
    ready: dict[str, tuple[Method, int]] = {}
    for name, build in case.methods.items():
        try:
            method = build()
            results[name] = {"error": _finite(method.error), "note": method.note}
            if method.error is not None and not method.error <= method.limit:
                results[name]["failure"] = f"wrong: its error is above {method.limit:.1e}"
                continue
            method.run()  # compiles, and fills caches
            results[name]["peak_bytes"], once = _peak_memory_and_time(method.run, device)
            ready[name] = (method, int(_SHORTEST_SAMPLE / once) + 1)
        except ImportError:
            results[name] = {"absent": "not installed"}
        except Exception as error:
            results[name] = {"failure": f"{type(error).__name__}: {error}"[:400]}

    samples: dict[str, list[float]] = {name: [] for name in ready}
    for turn in range(_MOST_SAMPLES):
        for name, (method, repeats) in ready.items():
            if turn < _FEWEST_SAMPLES or sum(samples[name]) * repeats < seconds:
                samples[name].append(_seconds(method.run, repeats, device))
    for name, (method, _) in ready.items():
        scaled = [sample / method.share / case.steps for sample in samples[name]]
        low, median, high = statistics.quantiles(scaled, n=4, method="inclusive")
        results[name] |= {"seconds": median, "spread": (high - low) / median}
        results[name] |= {"samples": len(scaled), "share": method.share}
    return {"name": case.name, "steps": case.steps, "curve": case.curve, "results": results}


def _finite(error: float | None) -> float | None:
    """JSON has no infinity."""
    return error if error is None or math.isfinite(error) else sys.float_info.max


def our_failure(measured: dict[str, Any]) -> str | None:
    """Why a case's first method, which is ours, was not timed."""
    first = next(iter(measured["results"].values()))
    return first.get("failure", first.get("absent"))


def _seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def _peak_memory_and_time(
    run: Callable[[], object], device: torch.device
) -> tuple[int | None, float]:
    """Memory above what was in use before: the allocator's on a GPU, resident pages on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        seconds = _seconds(run, 1, device)
        return torch.cuda.max_memory_allocated(device) - before, seconds
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would be reused, and not counted
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:  # both need Linux
        return None, _seconds(run, 1, device)
    before = _peak_resident_bytes()
    seconds = _seconds(run, 1, device)
    return max(0, _peak_resident_bytes() - before), seconds


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
