"""List each backend: why it cannot run here, or its error against the float64 reference."""

import subprocess
import sys
from pathlib import Path

import torch

import lswm_kernels
from lswm_kernels.runtime import cpu

_NO_GPU = "torch finds no GPU; it needs one, its driver, and a GPU build of torch"
_WORKER = "lswm_kernels.cli.check_backend"


def run(seconds: float = 180) -> int:
    """`seconds` is each backend's time limit, which includes compiling its kernels."""
    # Python warns when it runs a module that its own package has imported already.
    from lswm_kernels.cli.check_backend import operators

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"torch {torch.__version__}, CPU kernels: {cpu.instruction_set()}, GPU: {gpu or 'none'}")
    print("Relative errors are for the output / the worst gradient.")
    right = True
    for index, operator in enumerate(operators()):
        for backend, kind in operator.placements:
            label = f"{operator.name:<9}{backend:<7}on {kind:<5}"
            absent = kind == "cuda" and gpu is None
            if reason := _NO_GPU if absent else operator.unsupported(backend, torch.device(kind)):
                print(f"{label} not usable: {reason}", flush=True)
                continue
            for line in _in_own_process([str(index), backend, kind], seconds):
                print(f"{label} {line}", flush=True)
                right &= "FAILED" not in line and "WRONG" not in line
    return 0 if right else 1


def _in_own_process(arguments: list[str], seconds: float) -> list[str]:
    """A fault on a GPU spoils every later call in its process, and a hang would never return."""
    command = [sys.executable, "-m", _WORKER, *arguments]
    beside_package = Path(lswm_kernels.__file__).parents[1]  # so that it imports this very copy
    try:
        done = subprocess.run(command, cwd=beside_package, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return [*_lines(late.stdout), f"FAILED: no answer within {seconds:g} seconds"]
    ending = [f"FAILED: its process ended with status {done.returncode}", *_lines(done.stderr)[-1:]]
    return _lines(done.stdout) + ([": ".join(ending)] if done.returncode else [])


def _lines(output: bytes | None) -> list[str]:
    return (output or b"").decode(errors="replace").splitlines()
