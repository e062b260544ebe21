"""Makes the CPU pass for a GPU: the real launch code compiles, and the executor runs the PTX."""

import contextlib
import functools
import os
import struct
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

from lswm_kernels.runtime import devices, self_test
from lswm_kernels.runtime.cuda import compiler, driver
from lswm_kernels.runtime.cuda.kernel import Parameters
from tests.harness.executor.launch import Program
from tests.harness.executor.parser import ExecutionError
from tests.harness.targets import H100, resident_clusters

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings.nvrtc")

from tests.harness import triton_compiler  # noqa: E402

# Their blocks wait for one another, and the executor orders only blocks that run together.
_ORDERED_BY_TICKETS = {"lswm_step"}

_program = functools.cache(Program)
_identity = functools.cache(lambda edit: str(uuid.uuid4()))
_cuda_ptx = functools.cache(lambda kernel, arch: compiler.ptx(kernel, arch).decode().rstrip("\0"))


@dataclass
class Gpu:
    limits: devices.GpuLimits
    seed: int
    count_bank_conflicts: bool
    edit: Callable[[str], str]  # of each kernel's PTX
    launches: list = field(default_factory=list)  # (kernel, blocks)
    trial_launches: list = field(default_factory=list)  # the self-test's are kept apart
    bank_conflicts: Counter = field(default_factory=Counter)  # replays, by instruction

    @property
    def arch(self):
        """The plans for AMD and for later NVIDIA GPUs run as code for the nearest known target."""
        return min(self.limits.arch, 90) if isinstance(self.limits.arch, int) else 80

    def launch_cuda(self, kernel, device, blocks, arguments):
        parameters = [bytes(value) for value in Parameters(arguments).values]
        shape = blocks, kernel.threads, kernel.shared_memory, kernel.cluster, kernel.cooperative
        program = _program(self.edit(_cuda_ptx(kernel, self.arch)), kernel.name)
        self._run(kernel, program, parameters, arguments, *shape)

    def launch_triton(self, kernel, blocks, arguments):
        metadata, program = kernel.metadata, _program(self.edit(kernel.asm["ptx"]), kernel.name)
        shared = metadata.shared
        if isinstance(self.limits.arch, int) and shared > self.limits.shared_memory:
            raise triton.OutOfResources(shared, self.limits.shared_memory, "shared memory")
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        parameters = [*map(_c_bytes, [*arguments, 0, 0], program.parameter_sizes)]
        shape, cooperative = (
            (blocks, 32 * metadata.num_warps, shared, 1),
            metadata.launch_cooperative_grid,
        )
        self._run(kernel, program, parameters, arguments, *shape, cooperative)

    def _run(
        self,
        kernel,
        program,
        parameters,
        arguments,
        blocks,
        threads,
        shared,
        cluster,
        cooperative=False,
    ):
        if not (
            0 < blocks <= (self.limits.multiprocessors if cooperative else 2**31 - 1)
            and blocks % cluster == 0
            and cluster <= (16 if self.arch >= 90 else 1)
            and threads in range(32, program.most_threads + 1, 32)
            and (shared <= self.limits.shared_memory or isinstance(self.limits.arch, str))
        ):
            raise ExecutionError(f"{self.limits} cannot launch {blocks} blocks of {kernel}")
        launches = self.trial_launches if self_test._in_trial else self.launches
        launches.append((kernel, blocks))
        program.run(
            *(parameters, _tensors(arguments), blocks, threads, shared, cluster),
            cooperative=cooperative or kernel.name in _ORDERED_BY_TICKETS,
            seed=1000 * self.seed + len(launches),
            report_conflicts=self._note_conflicts if self.count_bank_conflicts else None,
        )

    def _note_conflicts(self, instruction, replays):
        self.bank_conflicts[instruction.decode()] += replays


@contextlib.contextmanager
def emulate(limits=H100, seed=0, *, count_bank_conflicts=False, edit=str):
    """Within this, the CUDA and Triton backends take CPU tensors. Yields the `Gpu`.

    The self-test is off, unless LSWM_KERNELS_SELF_TEST is set.
    """
    if edit is not str:  # a verdict on other PTX says nothing about this
        limits = replace(limits, identity=_identity(edit))
    mode = os.environ.get("LSWM_KERNELS_SELF_TEST", "0")
    gpu = Gpu(limits, seed, count_bank_conflicts, edit)
    with (
        mock.patch.object(driver, "missing_software", lambda: None),
        mock.patch.object(
            driver, "resident_clusters", lambda kernel, _: resident_clusters(limits, kernel.cluster)
        ),
        mock.patch.object(driver, "launch", gpu.launch_cuda),
        triton_compiler.intercept(
            limits, gpu.arch, gpu.launch_triton, ptx_options="-O0"
        ),  # only the PTX runs
        mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST=mode),
    ):
        yield gpu


def _c_bytes(value, size):
    if isinstance(value, float):
        return struct.pack("f", value)
    return (value.data_ptr() if torch.is_tensor(value) else value).to_bytes(
        size, "little", signed=True
    )


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif torch.is_tensor(argument):
            yield argument
