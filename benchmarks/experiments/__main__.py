"""Run a learning experiment, store its results, and make its tables and plots from them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import records
from benchmarks.experiments import NAMES, runner
from benchmarks.experiments.settings import Settings
from lswm_kernels.cli.options import count, rate

_SMOKE_RESULTS = Path("build/smoke")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experiments", description=__doc__)
    add = parser.add_argument
    add("name", choices=NAMES)
    add("--smoke", action="store_true", help="a few seconds' worth, to see that it runs")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--scale", type=rate, default=1.0, metavar="X", help="train X times as long")
    add("--seeds", type=count, metavar="N", help="(default: the experiment's own number)")
    add("--only", nargs="+", default=(), metavar="VARIANT", help="redo these, and keep the others")
    add("--text", type=Path, metavar="FILE", help="any file (default: Python's reference manual)")
    add("--output", type=Path, metavar="DIR", help="(default: benchmarks/results, or build/smoke)")
    add("--resume", action="store_true", help="keep the stored runs and add the missing ones")
    add("--report", action="store_true", help="train nothing; redo the tables and plots")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    name, device = arguments.name, torch.device(arguments.device)
    settings = Settings(device, arguments.scale, arguments.smoke, arguments.text)
    output = arguments.output or (_SMOKE_RESULTS if arguments.smoke else records.RESULTS)
    try:
        if not arguments.report:
            runner.run(name, settings, output, arguments.seeds, arguments.only, arguments.resume)
        print(runner.report(name, output))
    except (runner.CannotRun, OSError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # the fused kernels do; denormals would slow only their rivals
    main()
