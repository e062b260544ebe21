"""Times one headline case of `benchmarks.speed`: our methods, and then its main rival alone."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import records
from benchmarks.speed import SECONDS_PER_METHOD, planned
from lswm_kernels.bench.measure import fair_conditions, measure, our_failure


def main() -> str | None:
    """Returns why the case failed, if it did."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("index", type=int, help="among the suite's cases")
    parser.add_argument("--json", type=Path, help="without this, only compile our kernels")
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with fair_conditions():
        case = planned(arguments.suite, device, arguments.smoke)[arguments.index].case()
        ours, rival = dict([*case.methods.items()][: case.ours]), case.headline.rivals[0]
        if arguments.json is None:
            for build in ours.values():
                build()  # checks the method's result, and so runs all its kernels
            return None
        case = replace(case, methods=ours | {rival: case.methods[rival]})
        seconds = 0 if arguments.smoke else SECONDS_PER_METHOD[device.type]
        measured = measure(case, device, seconds, partial(records.save, arguments.json))
    if "seconds" not in (result := measured["results"][rival]):
        return f"{rival} was not timed: {result}"
    return our_failure(measured)


if __name__ == "__main__":
    raise SystemExit(main())
