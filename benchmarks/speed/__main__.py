"""Checks and times the kernels beside their rivals, and stores the results."""

import argparse
import importlib
import math
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import records
from benchmarks.speed import SUITES, report
from lswm_kernels.bench.measure import fair_conditions, measure, our_failure
from lswm_kernels.bench.tables import timings

_SECONDS_PER_METHOD = {"cpu": 0.5, "cuda": 0.3}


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

    suites = () if arguments.redraw else arguments.suites or SUITES
    try:
        with fair_conditions():
            failures = [run_suite(suite, arguments) for suite in suites]
    finally:  # an interrupted run still reports what it has
        if not arguments.only:
            report.write(arguments.output, arguments.device.type)
    return int(any(failures))


def run_suite(suite: str, arguments: argparse.Namespace) -> bool:
    """Returns whether the first method of any case, which is ours, failed."""
    device, deadline = arguments.device, time.monotonic() + arguments.budget
    torch.manual_seed(0)
    record = {"suite": suite, "environment": records.environment(device), "cases": []}
    path = arguments.output / f"speed-{suite}-{device.type}.json"
    seconds = 0 if arguments.smoke else _SECONDS_PER_METHOD[device.type]
    cases = importlib.import_module(f"benchmarks.speed.{suite}").cases(device, arguments.smoke)

    def store(measured: dict[str, Any]) -> None:
        if not arguments.only:
            records.save(path, record | {"cases": [*record["cases"], measured]})

    for case in cases:
        if arguments.only not in case.name:
            continue
        record["cases"].append(measure(case, device, seconds, store))
        print(timings(record["cases"][-1:]), flush=True)
        if time.monotonic() > deadline:
            print(f"{suite}: out of time; any later cases were left out")
            break
    return any(map(our_failure, record["cases"]))


if __name__ == "__main__":
    raise SystemExit(main())
