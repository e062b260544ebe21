"""Runs one grid of a PTX kernel on CPU tensors."""

import ctypes
import functools
from pathlib import Path

from tests.harness.builds import shared_library
from tests.harness.executor.parser import ExecutionError, Kernel

_COUNTS = ("parameter_bytes", "tensors", "blocks", "threads", "shared_bytes", "cluster")
_ReportConflicts = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)


class _Launch(ctypes.Structure):
    _fields_ = (
        ("parameters", ctypes.c_char_p),
        ("spans", ctypes.POINTER(ctypes.c_uint64)),
        *((name, ctypes.c_int64) for name in (*_COUNTS, "resident", "seed")),
        ("report_conflicts", _ReportConflicts),
    )


class Program(Kernel):
    def __init__(self, ptx, name):
        super().__init__(ptx, name)
        self._handle, count = ctypes.c_void_p(), len(self.constants)
        constants, result = (ctypes.c_uint64 * count)(*self.constants), ctypes.byref(self._handle)
        _check(_library().load(self.listing.encode(), constants, count, self.registers, result))

    def run(
        self, parameters, tensors, blocks, threads, shared_bytes=0, cluster=1, *,
        cooperative=False, seed=0, report_conflicts=None,
    ):  # fmt: skip
        """`parameters` are bytes. The kernel may touch global memory only within `tensors`."""
        if (sizes := [*map(len, parameters)]) != self.parameter_sizes:
            raise ExecutionError(f"it takes arguments of {self.parameter_sizes} bytes, not {sizes}")
        packed = b"".join(value + bytes(-len(value) % 16) for value in parameters)
        spans = [
            end for tensor in (*tensors, *self.tables) if tensor.numel() for end in _span(tensor)
        ]
        launch = _Launch(
            packed,
            (ctypes.c_uint64 * len(spans))(*spans),
            *(len(packed), len(spans) // 2, blocks, threads, shared_bytes, cluster),
            resident=blocks if cooperative else cluster,
            seed=seed,
            report_conflicts=_ReportConflicts(report_conflicts or 0),
        )
        _check(_library().run(self._handle, ctypes.byref(launch)))


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _check(message):
    if message:
        raise ExecutionError(message.decode())


@functools.cache
def _library():
    flags = [
        "-std=c++20",
        "-O3",
        "-march=native",
        "-ffp-contract=off",
        "-fvisibility-inlines-hidden",
    ]
    source = Path(__file__).with_name("executor.cpp")
    library = ctypes.CDLL(shared_library("executor.so", source, *flags))
    library.load.restype = library.run.restype = ctypes.c_char_p
    return library
