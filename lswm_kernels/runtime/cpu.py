"""Loads the build of the CPU kernels that suits this processor, and calls it."""

import ctypes
import functools
import os
import threading
from pathlib import Path

import torch

from lswm_kernels._core.compat import extension_path
from lswm_kernels.runtime import stamp

_FOLDER = Path(__file__).resolve().parent
_BUILDS = {"AVX512": "avx512", "AVX2": "avx2"}
_OUT_OF_MEMORY = 1  # LswmStatus in csrc/cpu/host.h


def instruction_set() -> str:
    """Follows torch's own choice, which ATEN_CPU_CAPABILITY overrides."""
    return _BUILDS.get(torch.backends.cpu.get_cpu_capability(), "baseline")


@functools.cache
def library() -> ctypes.PyDLL:
    path = _FOLDER / f"liblswm_{instruction_set()}.so"
    # The kernels release the GIL themselves, and a PyDLL raises what a signal handler left pending.
    loaded = ctypes.PyDLL(str(path))
    expected, remedy = _expected_stamp()
    if _stamp_in(loaded) != expected:
        raise RuntimeError(f"{path} was built from other sources than this package's; {remedy}")
    return loaded


def _expected_stamp() -> tuple[str, str]:
    """With the way to get a library that has it."""
    checkout, record = _FOLDER.parents[1], _FOLDER / stamp.RECORD
    if record.exists():
        return record.read_text(), "reinstall it with pip's --force-reinstall --no-cache-dir"
    remedy = f"run `python setup.py build_ext --inplace` in {checkout}, or install it again"
    return stamp.of_sources(checkout / "csrc"), remedy


def _stamp_in(loaded: ctypes.PyDLL) -> str | None:
    if not hasattr(loaded, stamp.SYMBOL):  # from release 0.2 or earlier
        return None
    return ctypes.string_at(loaded[stamp.SYMBOL]).decode()


@functools.cache
def unavailable() -> str | None:
    """Why there is no library. A stale one raises, so that no call falls back to a slow path."""
    try:
        library()
    except OSError as error:
        return (
            f"the CPU kernels did not load ({error}); install a C++17 compiler, "
            "then reinstall lswm-kernels with pip's --no-cache-dir"
        )
    return None


def call(entry: str, arguments: bytes, *, threaded: bool) -> None:
    """Runs a kernel, on torch's threads or on this one. Ctrl-C interrupts it."""
    host = _host(threaded, threading.get_ident() == threading.main_thread().ident)
    if getattr(library(), entry)(arguments, host) == _OUT_OF_MEMORY:
        raise MemoryError(f"the CPU kernel {entry} could not allocate its scratch memory")


@functools.cache
def _host(threaded: bool, on_main_thread: bool) -> ctypes.Array[ctypes.c_void_p]:
    """LswmHost in csrc/cpu/host.h."""
    # Windows looks for a symbol only in the library that is named, and not in those that it loads.
    torch_library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else extension_path())
    functions = [
        torch_library.torch_parallel_for if threaded else 0,
        ctypes.pythonapi.PyEval_SaveThread,
        ctypes.pythonapi.PyEval_RestoreThread,
        ctypes.pythonapi.PyErr_CheckSignals if on_main_thread else 0,
    ]
    return (ctypes.c_void_p * len(functions))(*(ctypes.cast(f, ctypes.c_void_p) for f in functions))
