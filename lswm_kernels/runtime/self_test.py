"""Tests each compiled GPU kernel on the user's own GPU, before the kernel first serves a call.

A fault in a compiler, a driver or a device would otherwise give a wrong result in silence.
"""

import re
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels.runtime import cache, devices, switches

# Rounding errors are spread over a result, and a fault may lie in a single element. So one element
# may be this many times further off than the result as a whole.
ELEMENT_SLACK = 10


class Failure(RuntimeError):
    """A kernel did not pass, and has written nothing of the user's call."""


class Trial(NamedTuple):
    """A small problem for the kernels under test. Results go by name."""

    run: Callable[[], Mapping[str, Tensor]]
    exact: Mapping[str, Tensor]  # from PyTorch's own operations in float64, on the CPU
    limits: Mapping[str, float]  # of each result's relative error


# What is wrong with some kernels on some GPU; empty if they passed.
_verdicts: dict[tuple[devices.GpuLimits, Hashable], str] = {}
_lock = threading.RLock()
_in_trial = False  # read and written only under the lock


def require(
    device: torch.device,
    kernels: Hashable,
    compiler: Callable[[], object],
    trial: Callable[[], Trial],
) -> None:
    """Raises `Failure` unless these kernels pass their trial, or have passed it before.

    The repr of `kernels` and the release that `compiler` gives must determine the compiled code.
    """
    if (mode := switches.self_test()) == "0":
        return
    subject = devices.limits_of(device), kernels
    verdict = None if mode == "always" else _verdicts.get(subject)
    if verdict is None:
        with _lock:
            if _in_trial:  # a trial goes through the same launch code as any call
                return
            key = cache.key_of("verdict", subject, compiler(), cache.source_digest())
            stored = None if mode == "always" else cache.read(key)
            if stored is not None:
                verdict = _verdicts[subject] = stored.decode()
            elif not devices.is_capturing(device):
                verdict = _verdicts[subject] = _test(device, trial, key)
            elif (verdict := _verdicts.get(subject)) is None:
                warnings.warn(
                    "lswm_kernels cannot test a kernel that is first used during graph capture; "
                    "run the same call once before capturing it",
                    stacklevel=2,
                )
    if verdict:
        raise Failure(f"a kernel failed its self-test on this GPU ({verdict})")


def _test(device: torch.device, trial: Callable[[], Trial], key: str) -> str:
    """Returns the verdict, and stores it if another process would come to the same."""
    global _in_trial
    devices.synchronize(device)  # an error in the user's earlier work must not count against ours
    _in_trial = True
    try:
        with torch.no_grad():
            return _store(key, find_fault(trial()))
    except RuntimeError as error:
        if re.search("out of memory|ALLOC_FAILED", str(error), re.IGNORECASE):
            raise
        fault = f"{type(error).__name__}: {error}".partition("\n")[0]
    finally:
        _in_trial = False
    try:
        devices.synchronize(device)
    except RuntimeError:
        # A fault on the device fails every later call of this process, whichever backend makes it.
        raise RuntimeError(
            f"a kernel of lswm_kernels crashed {device} in its self-test. Start the program again, "
            f"and backend=None will avoid that kernel ({_store(key, fault)})"
        ) from None
    return fault  # a launch that was refused may work in another process


def _store(key: str, fault: str) -> str:
    verdict = fault and f"{fault}; delete {cache.directory() / key} to test it again"
    cache.write(key, verdict.encode())
    return verdict


def find_fault(trial: Trial) -> str:
    """Runs the trial twice, because a race seldom goes wrong in the same way twice."""
    first, second = ({name: x.cpu() for name, x in trial.run().items()} for _ in range(2))
    for name, exact in trial.exact.items():
        if not (error := scaled_error(first[name], exact)) <= trial.limits[name]:
            return f"{name} has an error of {error:.1e}, and the limit is {trial.limits[name]:.1e}"
        if not torch.equal(first[name], second[name]):
            return f"{name} differs between two runs on the same input"
    return ""


def scaled_error(result: Tensor, exact: Tensor) -> float:
    """The relative error of the whole, or that of the worst element over `ELEMENT_SLACK`."""
    distance, size = exact.sub(result).abs_(), exact.norm()
    whole = distance.norm() / size
    worst = distance.div_(exact.abs().add_(size / exact.numel() ** 0.5)).max()
    return torch.maximum(whole, worst / ELEMENT_SLACK).item()
