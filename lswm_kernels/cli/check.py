"""List each backend: why it cannot run here, or its error against the float64 reference."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import lswm_kernels
from lswm_kernels.cli.families import FAMILIES, WRONG
from lswm_kernels.runtime import cpu

_NO_GPU = "torch finds no GPU; it needs one, its driver, and a GPU build of torch"
_WORKER = "lswm_kernels.cli.check_backend"
_MOST_WORKERS = 4  # each takes about half a gigabyte of the GPU's memory


def run(seconds: float = 180) -> int:
    """`seconds` is each family's time limit, which includes compiling its kernels."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"torch {torch.__version__}, CPU kernels: {cpu.instruction_set()}, GPU: {gpu or 'none'}")
    print("Relative errors are for the output / the worst gradient.", flush=True)
    right, previous = True, None
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS))
    try:
        for passed, text in pool.map(partial(_check, seconds), range(len(FAMILIES))):
            if text != previous:  # a backend's families may all lack the same thing
                print(text, flush=True)
            right, previous = right and passed, text
    finally:
        pool.shutdown(cancel_futures=True)
    return 0 if right else 1


def _check(seconds: float, index: int) -> tuple[bool, str]:
    """A fault on a GPU spoils every later call in its process, and a hang would never return."""
    family = FAMILIES[index]
    absent = family.kind == "cuda" and not torch.cuda.is_available()
    if reason := _NO_GPU if absent else family.unsupported(torch.device(family.kind)):
        return True, f"{family.placement} not usable: {reason}"
    command = [sys.executable, "-m", _WORKER, str(index)]
    beside_package = Path(lswm_kernels.__file__).parents[1]  # so that it imports this very copy
    try:
        done = subprocess.run(command, cwd=beside_package, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        ending = f"no answer within {seconds:g} seconds"
        return False, "\n".join([*_lines(late.stdout), f"{family.label}FAILED: {ending}"])
    lines = _lines(done.stdout)
    if done.returncode not in (0, WRONG):
        ending = ": ".join(
            [f"its process ended with status {done.returncode}", *_lines(done.stderr)[-1:]]
        )
        lines.append(f"{family.label}FAILED: {ending}")
    return done.returncode == 0, "\n".join(lines)


def _lines(output: bytes | None) -> list[str]:
    return (output or b"").decode(errors="replace").splitlines()
