"""A kernel's specialisation, its sources, and the C form of its arguments."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.runtime import structs
from lswm_kernels.runtime.cache import SOURCES

# Each dtype's name in cuda/types.cuh.
ELEMENTS = {torch.float32: "float", torch.bfloat16: "lswm::bf16", torch.float16: "lswm::f16"}

Argument = Tensor | int | None | float | ctypes.c_int32 | tuple[Any, ...]


@dataclass(frozen=True)
class Kernel:
    """One specialisation of an `extern "C" __global__` function."""

    source: str  # relative to csrc, as is every #include
    name: str
    defines: tuple[tuple[str, int | str], ...]
    threads: int  # per block
    shared_memory: int = 0  # dynamic, in bytes per block
    cluster: int = 1  # blocks
    cooperative: bool = False  # all blocks run at once, or the driver refuses the launch

    def macros(self) -> list[str]:
        """Compiler flags for `defines`, THREADS, SHARED_BYTES, CLUSTER and COOPERATIVE."""
        shape = {"THREADS": self.threads, "SHARED_BYTES": self.shared_memory}
        values = (
            dict(self.defines) | shape | {"CLUSTER": self.cluster, "COOPERATIVE": self.cooperative}
        )
        return [f"-D{k}={int(v) if isinstance(v, bool) else v}" for k, v in values.items()]

    def files(self) -> dict[str, str]:
        """The text of the source and of all that it includes, by name."""
        texts: dict[str, str] = {}
        pending = [self.source]
        while pending:
            name = pending.pop()
            if name not in texts:
                texts[name] = (SOURCES / name).read_text(encoding="utf-8")
                pending += re.findall(r'^#include "(.+)"', texts[name], re.MULTILINE)
        return texts


class Parameters:
    """Arguments as the `void**` that a launch takes.

    A tensor or None is a pointer, an int is an i64, a float is a float, a `c_int32` is an int, and
    a named tuple is a struct, as `runtime.structs` lays it out.
    """

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self.values = [_c_value(argument) for argument in arguments]
        self.pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self.values))


def _c_value(argument: Argument) -> Any:
    if isinstance(argument, ctypes.c_int32):
        return argument
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, tuple):
        packed = structs.pack(argument)
        return (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
    return ctypes.c_int64(argument.data_ptr() if isinstance(argument, Tensor) else argument or 0)


class CudaError(RuntimeError):
    """The CUDA driver or NVRTC refused a call. The message holds their own text."""
