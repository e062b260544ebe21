"""Loads the build of the CPU kernels that suits this processor, and calls it."""

import ctypes
import functools
import os
import threading
from pathlib import Path

import torch

from lswm_kernels._torch_compat import extension_path

_BUILDS = {"AVX512": "avx512", "AVX2": "avx2"}
_OUT_OF_MEMORY = 1  # LswmStatus in csrc/cpu/host.h


def instruction_set() -> str:
    """Follows torch's own choice, which ATEN_CPU_CAPABILITY overrides."""
    return _BUILDS.get(torch.backends.cpu.get_cpu_capability(), "baseline")


@functools.cache
def library() -> ctypes.PyDLL:
    # The kernels release the GIL themselves, and a PyDLL raises what a signal handler left pending.
    return ctypes.PyDLL(str(Path(__file__).with_name(f"liblswm_{instruction_set()}.so")))


@functools.cache
def unavailable() -> str | None:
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
