"""Builds in place, then tests, sanitizes and benchmarks on this machine's GPU, into one folder.

It needs no network and no installation, and it goes on past failures.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import records
from benchmarks.speed import SUITES

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
_GRACE = 5  # seconds in which an interrupted stage may still write what it has
_TEST_PACKAGES = ("pytest", "pytest_timeout", "xdist", "hypothesis", "ninja", "matplotlib")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_SECONDS_PER_SUITE = {"recurrence": 75, "conv": 55, "long_sequences": 55, "generation": 15}


class Stage(NamedTuple):
    name: str
    seconds: float  # it is stopped after these
    command: list[str]
    packages: tuple[str, ...] = ()  # that it imports, beside the library's own dependencies

    def lacks(self) -> list[str]:
        programs = [] if shutil.which(self.command[0]) else self.command[:1]
        return programs + [name for name in self.packages if not importlib.util.find_spec(name)]


def rounds(output: Path, smoke: bool) -> list[list[Stage]]:
    """A round's stages run together. The longest stages of all rounds add up to under 8 minutes."""
    build = Stage(
        "build", 30, [PYTHON, "setup.py", "build_ext", "--inplace"], ("setuptools", "ninja")
    )
    pytest = [PYTHON, "-m", "pytest", "-v", "--tb=short", f"--junitxml={output / 'tests.xml'}"]
    if smoke:
        pytest += ["tests/recurrence/test_reference.py", "-k", "published and cpu"]
    else:
        pytest += [
            "-m",
            "gpu and not exhaustive",
            "-n",
            str(min(os.cpu_count() or 1, 12)),
            "--timeout",
            "120",
        ]
    small_cases = [PYTHON, "-m", "benchmarks.small_cases"]
    checks = [
        Stage("check", 210, [PYTHON, "-m", "lswm_kernels", "check"]),
        Stage("tests", 210, pytest, _TEST_PACKAGES),
    ]
    if smoke:
        checks.append(Stage("small-cases", 210, small_cases))
    else:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
        # cuda.bindings looks up functions that the driver may lack, which would count as errors.
        options = ["--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
        sanitizer = [shutil.which(toolkit.name) or str(toolkit), *options]
        checks += [Stage(tool, 210, [*sanitizer, tool, *small_cases]) for tool in _SANITIZERS]

    speed = [PYTHON, "-m", "benchmarks.speed", "--output", str(output), *["--smoke"] * smoke]
    timings = []
    for suite in SUITES[:1] if smoke else SUITES:
        seconds = _SECONDS_PER_SUITE[suite]
        command = [*speed, suite, f"--budget={seconds * 0.7}"]
        timings.append([Stage(f"speed-{suite}", seconds, command, ("matplotlib",))])
    # The smoke test leaves alone the libraries that other tests have loaded.
    return [*([] if smoke else [[build]]), checks, *timings]


def run(stage: Stage, output: Path, patience: float) -> tuple[str, str, str]:
    """Returns a row of the summary."""
    start = time.monotonic()
    if missing := stage.lacks():
        outcome = f"skipped: install {', '.join(missing)}"
    else:
        outcome = execute(stage, output / f"{stage.name}.log", stage.seconds * patience)
    print(f"{stage.name}: {outcome}", flush=True)
    return stage.name, outcome, f"{time.monotonic() - start:.0f}"


def execute(stage: Stage, log_path: Path, seconds: float) -> str:
    # Without torch's caching allocator, the sanitizer sees each tensor's real bounds.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage.name in _SANITIZERS else {}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | uncached
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        stop(process)
        return "FAILED: out of time"
    return f"FAILED with status {status}" if status else "passed"


def stop(process: subprocess.Popen) -> None:
    """Interrupts first: pytest prints its tracebacks only as it ends."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # its workers too
    process.wait()


def report(plan: list[list[Stage]], output: Path, patience: float) -> bool:
    """Returns whether no stage failed."""
    output.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    heading, rows = f"# GPU report\n\n{records.describe(records.environment(device))}\n\n", []
    for stages in plan:
        with ThreadPoolExecutor(len(stages)) as pool:
            rows += pool.map(lambda stage: run(stage, output, patience), stages)
        summary = heading + records.table(["Stage", "Outcome", "Seconds"], rows)
        (output / "summary.md").write_text(summary)
    print(summary)
    return not any(outcome.startswith("FAILED") for _, outcome, _ in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "gpu-report", metavar="DIR")
    add("--only", nargs="+", metavar="STAGE", help="run just these stages")
    add("--patience", type=float, default=1, help="multiplies every time limit")
    add("--smoke", action="store_true", help="a token of each stage, which needs no GPU")
    arguments = parser.parse_args()
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --smoke runs without one")
    output = arguments.output.resolve()
    plan = rounds(output, arguments.smoke)
    if arguments.only:
        names = [stage.name for stages in plan for stage in stages]
        if not set(arguments.only) <= set(names):
            parser.error(f"the stages are {', '.join(names)}")
        plan = [
            kept for stages in plan if (kept := [s for s in stages if s.name in arguments.only])
        ]
    return 0 if report(plan, output, arguments.patience) else 1


if __name__ == "__main__":
    raise SystemExit(main())
