"""Checks and times the kernels beside their rivals, and stores the results.

The status is 1 if any method of ours is wrong or fails, or if any case is left out.
"""

import argparse
import ctypes
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import records
from benchmarks.speed import SECONDS_PER_METHOD, SUITES, Planned, planned, report
from lswm_kernels.bench.measure import fair_conditions, measure, our_failure
from lswm_kernels.bench.tables import timings


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--output", type=Path, default=records.RESULTS, metavar="DIR")
    add("--only", default="", metavar="TEXT", help="print the cases named so, and store nothing")
    add("--budget", type=float, default=math.inf, help="seconds after which a suite starts no case")
    add("--smoke", action="store_true", help="tiny shapes, to show that it runs; needs --output")
    add("--redraw", action="store_true", help="only remake tables and plots from stored results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if arguments.smoke and arguments.output == records.RESULTS:
        parser.error("--smoke would overwrite the stored results; give --output")

    chosen: dict[str, list[Planned]] = {}
    for suite in () if arguments.redraw else arguments.suites or SUITES:
        cases = planned(suite, arguments.device, arguments.smoke)
        chosen[suite] = [case for case in cases if arguments.only in case.name]
    if chosen and not any(chosen.values()):
        parser.error(f"no case has {arguments.only!r} in its name")

    try:
        with fair_conditions():
            on_default = {}
            if arguments.device.type == "cpu":
                on_default = with_default_allocator(chosen, arguments)
                keep_freed_memory()
            failures = [
                line for each in chosen.items() for line in run_suite(*each, on_default, arguments)
            ]
    finally:  # an interrupted run still reports what it has
        if not arguments.only:
            report.write(arguments.output, arguments.device.type)
    for failure in failures:
        print(f"FAILED: {failure}")
    return int(bool(failures))


def with_default_allocator(
    chosen: dict[str, list[Planned]], arguments: argparse.Namespace
) -> dict[str, Any]:
    """The results of the headline cases by name, with only the methods that their headlines use."""
    results = {}
    for plan in (plan for cases in chosen.values() for plan in cases if plan.headline):
        case, (_, ours, rivals) = plan.case(), plan.headline
        methods = {name: case.methods[name] for name in (ours, *rivals) if name in case.methods}
        measured = measure(
            replace(case, methods=methods, ours=1), arguments.device, _seconds(arguments)
        )
        results[plan.name] = measured["results"]
    return results


def keep_freed_memory() -> None:
    """Puts all methods on equal terms: from here on, none waits for Linux to clear fresh pages.

    Otherwise our kernels gain from asking for huge pages, which their rivals do not. glibc cannot
    be set back afterwards.
    """
    libc, trim_threshold, mmap_max = ctypes.CDLL("libc.so.6"), -1, -4  # of mallopt
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)  # never


def _seconds(arguments: argparse.Namespace) -> float:
    return 0 if arguments.smoke else SECONDS_PER_METHOD[arguments.device.type]


def run_suite(
    suite: str, cases: list[Planned], on_default: dict[str, Any], arguments: argparse.Namespace
) -> list[str]:
    """Returns a line for each case that failed or was left out."""
    device, deadline = arguments.device, time.monotonic() + arguments.budget
    record = {"suite": suite, "environment": records.environment(device)}
    path = arguments.output / f"speed-{suite}-{device.type}.json"
    finished: list[dict[str, Any]] = []

    def store(*under_way: dict[str, Any]) -> None:
        unfinished = [case.name for case in cases[len(finished) :]]
        if not arguments.only:
            records.save(
                path, record | {"cases": [*finished, *under_way], "unfinished": unfinished}
            )

    for case in cases:
        finished.append(measure(case.case(), device, _seconds(arguments), store))
        if case.name in on_default:
            finished[-1]["with_default_allocator"] = on_default[case.name]
        store()
        print(timings(finished[-1:]), flush=True)
        if time.monotonic() > deadline:
            break
    failures = [f"{case['name']}: {why}" for case in finished if (why := our_failure(case))]
    return failures + [f"{case.name}: left out for lack of time" for case in cases[len(finished) :]]


if __name__ == "__main__":
    raise SystemExit(main())
