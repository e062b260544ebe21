"""Checks, times and stresses the kernels on this machine's GPU, and writes one summary.

It needs no network and no installation, and it goes on past failures. What matters most comes
first, and the summary is rewritten after every stage, so a run may be cut off at any time.
"""

import argparse
import itertools
import os
import shlex
import shutil
import signal
import sys
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import torch

from benchmarks import records
from benchmarks.gpu import stages, summary
from benchmarks.gpu.stages import PASSED, ROOT, Stage
from benchmarks.gpu.summary import Round
from benchmarks.speed import SUITES, planned
from lswm_kernels.cli import options
from lswm_kernels.cli.families import FAMILIES
from lswm_kernels.models import MIXERS

PYTHON = [sys.executable]
_CHECK = "lswm_kernels.cli.check_backend"
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_MOST_WORKERS = 16  # each holds a CUDA context
_SHARES_OF_CONSTANTS = 4  # processes that compile the kernels of the "constants" stage
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# For stages that compare with float64 themselves. A false alarm must not cost them their results.
_NO_SELF_TEST = {"LSWM_KERNELS_SELF_TEST": "0", "LSWM_KERNELS_PRINT_PLANS": "1"}


class Planner:
    """The rounds of one run. Every time limit goes through `stage` or `pytest`, and so scales."""

    def __init__(self, output: Path, smoke: bool, patience: float) -> None:
        self.output, self.smoke, self.patience = output, ["--smoke"] * smoke, patience
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        self.on_nvidia = self.device.type == "cuda" and not torch.version.hip
        self.families = {
            str(index): family
            for index, family in enumerate(FAMILIES)
            if family.kind == self.device.type == "cuda"
            and (self.on_nvidia or family.backend != "cuda")
        }

    def first_rounds(self) -> list[Round]:
        """A verdict on every family of kernels, the headline timings and the plans' constants."""
        on_cpu = [str(index) for index, family in enumerate(FAMILIES) if family.kind == "cpu"]
        check_cpu = self.stage("check-cpu", 60, ["-m", _CHECK, *on_cpu])
        constants = ["-m", "benchmarks.gpu.constants", *self.smoke]
        environment = _NO_SELF_TEST | {
            "LSWM_KERNELS_PLAN": "estimate",
            "LSWM_KERNELS_PRINT_PLANS": "0",
        }
        compiling, timing = self._headlines()
        modelling = []
        if self.on_nvidia:
            modelling.append(self.stage("constants", 150, constants, environment))
            for share in range(_SHARES_OF_CONSTANTS):
                command = [*constants, "--compile", str(share), str(_SHARES_OF_CONSTANTS)]
                name = f"compile-constants-{share}"
                compiling.append(self.stage(name, 240, command, environment | _ONE_THREAD))
        # A smoke test leaves alone the libraries that other tests have loaded.
        build = [] if self.smoke else [self.stage("build", 240, ["setup.py", "build_ext", "-i"])]
        in_parallel = [*build, *self._checks(), *compiling]
        return [
            Round("Kernels on the GPU", in_parallel, self.workers, summary.verdicts),
            Round("Kernels on the CPU", [check_cpu], findings=summary.verdicts),
            Round("Headline timings", timing, findings=summary.speed_ups),
            Round("Measured beside modelled", modelling, findings=summary.whole_output),
            Round(
                "Stress and training", self._stress_and_training(), self.workers, summary.last_lines
            ),
        ]

    def later_rounds(self) -> list[Round]:
        tests = self.pytest("tests", 540, "-m", "gpu and not exhaustive", "-k", "not test_stress")
        speed = ["-m", "benchmarks.speed", f"--output={self.output}", *self.smoke]
        suites = [
            self.stage(f"speed-{name}", 540, [*speed, name], _NO_SELF_TEST) for name in SUITES
        ]
        # With a cache of its own, so that the stored winners change no later run.
        apart = {"LSWM_KERNELS_CACHE": str(self.output / "logs" / "tune")}
        tuning = [
            self.stage(f"tune-{operator}", 240, ["-m", "lswm_kernels", "tune", operator], apart)
            for operator in ("lswm", "conv") * (not self.smoke)
        ]
        return [
            Round("Sanitizers", self._sanitizers(), self.workers),
            Round("The other GPU tests", [tests], findings=summary.last_lines),
            Round("Every benchmark", suites[:1] if self.smoke else suites),
            Round("Tuning", tuning, findings=summary.whole_output),
        ]

    def stage(
        self,
        name: str,
        seconds: float,
        python: list[str],
        environment: dict[str, str] | None = None,
    ) -> Stage:
        return Stage(name, seconds * self.patience, [*PYTHON, *python], environment or {})

    def pytest(self, name: str, seconds: float, *selection: str) -> Stage:
        flags = ["-v", "--tb=short", f"--timeout={240 * self.patience}"]
        if self.smoke:
            selection = "tests/recurrence/test_reference.py", "-k", "published and cpu"
        else:
            flags += ["-n", str(min(self.workers, 12))]
        return self.stage(name, seconds, ["-m", "pytest", *flags, *selection])

    def _checks(self) -> list[Stage]:
        """Each family has a process, since a fault on a GPU spoils every later call in one."""
        slowest_first = sorted(self.families.items(), key=lambda item: item[1].backend != "triton")
        named = {f"check-{x.operator}-{x.backend}-{x.name}": index for index, x in slowest_first}
        return [self.stage(name, 240, ["-m", _CHECK, i], _ONE_THREAD) for name, i in named.items()]

    def _headlines(self) -> tuple[list[Stage], list[Stage]]:
        """The stages that compile, and those that time. Each suite's first case comes early."""
        by_suite, compiling, timing = [], [], []
        for suite in SUITES:
            cases = planned(suite, self.device, bool(self.smoke))
            by_suite.append([(suite, index) for index, case in enumerate(cases) if case.headline])
        for suite, index in filter(None, itertools.chain(*itertools.zip_longest(*by_suite))):
            command = ["-m", "benchmarks.gpu.headline_case", suite, str(index), *self.smoke]
            name, seconds = f"{suite}-{index}", 60 if suite in ("recurrence", "conv") else 120
            compiling.append(
                self.stage(f"compile-{name}", 240, command, _NO_SELF_TEST | _ONE_THREAD)
            )
            stored = f"--json={self.output / 'logs' / f'headline-{name}.json'}"
            timing.append(
                self.stage(f"headline-{name}", seconds, [*command, stored], _NO_SELF_TEST)
            )
        return compiling, timing

    def _stress_and_training(self) -> list[Stage]:
        stress = self.pytest("stress", 240, "tests/recurrence/test_stress.py", "-m", "gpu")
        train = ["-m", "lswm_kernels", "train", "--bf16", "--model"]
        models = () if self.smoke else MIXERS
        return [stress, *(self.stage(f"train-{x}", 240, [*train, x], _ONE_THREAD) for x in models)]

    def _sanitizers(self) -> list[Stage]:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
        # cuda.bindings looks up functions that the driver may lack, which would count as errors.
        flags = ["--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
        sanitizer = [shutil.which(toolkit.name) or str(toolkit), *flags]
        # Without torch's caching allocator, the sanitizer sees each tensor's real bounds.
        environment = _NO_SELF_TEST | _ONE_THREAD | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        groups, found = defaultdict(list), []
        for index, family in self.families.items():
            if family.backend != "torch" and self.on_nvidia:
                groups[f"{family.operator}-{family.backend}"].append(index)
        for tool, (group, indices) in itertools.product(_SANITIZERS, groups.items()):
            stage = self.stage(f"{tool}-{group}", 420, ["-m", _CHECK, *indices], environment)
            command = [*sanitizer, tool, *stage.command]
            found.append(stage._replace(command=command, refusal="Device not supported"))
        return found


def report(plan: list[Round], output: Path) -> bool:
    """Returns whether every stage ran, and none failed."""
    (logs := output / "logs").mkdir(parents=True, exist_ok=True)
    for earlier in logs.glob("headline-*.json"):
        earlier.unlink()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    heading = f"# GPU report\n\n{records.describe(records.environment(device))}\n\n"
    heading += f"Options: {shlex.join(sys.argv[1:]) or 'none'}\n\n"
    found = summary.Summary(plan)

    def write() -> None:
        (output / "summary.md").write_text(heading + found.page(), "utf-8")

    write()
    with suppress(KeyboardInterrupt):
        for each in plan:
            with closing(stages.run(each.stages, each.workers, logs)) as results:
                for result in results:
                    found.add(result)
                    write()
                    print(summary.status_line(result), flush=True)
            print(f"\n{found.section(each)}", end="", flush=True)
    write()  # the interrupt may have cut the file short
    print(f"{found.overview()}\nSee {output / 'summary.md'}.")
    return found.verdict == PASSED


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "gpu-report", metavar="DIR")
    add("--first", action="store_true", help="stop before the sanitizers and the long stages")
    add("--only", nargs="+", metavar="STAGE", help="run just the stages whose names start so")
    add("--patience", type=options.rate, default=1, help="multiplies every time limit")
    add("--smoke", action="store_true", help="tiny shapes and a token test, which need no GPU")
    arguments = parser.parse_args()
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --smoke runs without one")
    planner = Planner(arguments.output.resolve(), arguments.smoke, arguments.patience)
    plan = planner.first_rounds() + ([] if arguments.first else planner.later_rounds())
    names, starts = [stage.name for each in plan for stage in each.stages], arguments.only or [""]
    for start in starts:
        if not any(name.startswith(start) for name in names):
            parser.error(f"no stage starts with {start!r}; the stages are {', '.join(names)}")
    plan = [
        each._replace(stages=kept)
        for each in plan
        if (kept := [stage for stage in each.stages if stage.name.startswith(tuple(starts))])
    ]
    return 0 if report(plan, planner.output) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise SystemExit(main())
