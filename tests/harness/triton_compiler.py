"""Compiles what the real launch code would run on a target, with no GPU and no driver."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lswm_kernels.runtime import devices
from tests.harness.cuda_compile import Compiled


@dataclass(frozen=True)
class Launch:
    kernel: triton.compiler.CompiledKernel
    programs: int

    @property
    def assembly(self):
        return self.kernel.asm.get("ptx") or self.kernel.asm["amdgcn"]

    @property
    def compiled(self):
        """On NVIDIA."""
        return Compiled(self.kernel.asm["cubin"], self.kernel.name, self.kernel.metadata.shared)


class _Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        amd = isinstance(self.arch, str)
        return GPUTarget("hip", self.arch, 64) if amd else GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps a cache for each device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def intercept(limits, arch, launch, **options):
    """Plans for `limits`, compiles for `arch`, and calls `launch(kernel, programs, arguments)`."""
    run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **keywords):
        kernel = run(function, *args, grid=grid, warmup=True, **keywords | options)
        given = dict(zip(function.arg_names, args, strict=False)) | keywords
        passed = [name for name, kind in kernel.src.signature.items() if kind != "constexpr"]
        launch(kernel, *grid, [given[name] for name in passed])

    with (
        mock.patch.object(devices, "gpu_limits", lambda device: limits),
        mock.patch.object(triton.runtime.driver, "_active", _Driver(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST="0"),  # it needs kernels that run
    ):
        yield


@contextlib.contextmanager
def compile_for(limits):
    """Yields a list, to which each launch on CPU tensors is added instead of being run."""
    launches = []
    with intercept(limits, limits.arch, lambda *launch: launches.append(Launch(*launch[:2]))):
        yield launches
