"""What reaches the CUDA driver, through Triton's real launcher."""

import contextlib
import os
import re
import struct
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.jit import JITFunction

from lswm_kernels.recurrence.backends import triton as backend
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.triton.plan import plan
from lswm_kernels.runtime import devices
from tests.harness import driver
from tests.harness.targets import H100, KIB

pytestmark = pytest.mark.compile
ROWS, WIDTH, FAR, STREAM = 3, 64, 2**35, 7000
SHARED_MEMORY = 8 * KIB  # too little for one program to hold this width
SMALL_GPU = replace(H100, multiprocessors=4, shared_memory=SHARED_MEMORY)


FORMATS = {"u64": "q", "u32": "i", "f32": "f"}


@contextlib.contextmanager
def real_launcher(limits):
    """Yields the driver's launches, each with the `arguments` that Triton was given."""
    seen = driver.Driver(SHARED_MEMORY)  # like autograd's threads, this one has no context
    gpu, run = CudaDriver(), JITFunction.run
    gpu.get_current_device, gpu.get_current_stream = lambda: 0, lambda device: STREAM
    gpu.get_device_capability = lambda device: divmod(limits.arch, 10)

    def observed(kernel, *args, grid, warmup, **keywords):
        kernel.device_caches.clear()  # it may hold what an earlier driver has loaded
        ptx = run(kernel, *args, grid=grid, warmup=True, **keywords).asm["ptx"]
        formats = [FORMATS[name] for name in re.findall(r"\.param \.(\w+) .*_param_\d", ptx)]
        seen.parameter_sizes = [*map(struct.calcsize, formats)]
        run(kernel, *args, grid=grid, warmup=False, **keywords)
        launch, given = (
            seen.launches[-1],
            dict(zip(kernel.arg_names, args, strict=False)) | keywords,
        )
        launch.parameters = [*struct.unpack("<" + "".join(formats), b"".join(launch.parameters))]
        launch.arguments = addressed({name: given[name] for name in kernel.arg_names})

    with (
        mock.patch.object(devices, "gpu_limits", lambda device: limits),
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(JITFunction, "run", observed),
        mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST="0"),
    ):
        yield seen.launches


def launches_planned_for(limits, backward):
    x = torch.empty(ROWS, 1, WIDTH, dtype=torch.bfloat16)
    saved, weight = x.new_empty(ROWS, 1, 8 * WIDTH), x.new_empty(1, 6, WIDTH, WIDTH)
    bias, state = torch.empty(1, 6, WIDTH), torch.empty(ROWS, 5, WIDTH)
    far = x.as_strided(x.shape, (WIDTH, FAR, 1))

    def sweep():
        if not backward:
            return backend.forward(Forward(far, weight, bias, state, y=x))
        return backend.backward(Backward(saved, weight, bias, state, state, dy=far, grad_clip=0.25))

    with real_launcher(limits) as launches:
        sweep()
    return launches


def addressed(arguments):
    return {name: a.data_ptr() if torch.is_tensor(a) else a for name, a in arguments.items()}


@pytest.fixture(scope="module")
def worker():
    with driver.process() as executor:
        yield executor


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_a_split_sweep_is_cooperative_and_gets_its_arguments(worker, backward):
    (launch,) = worker.submit(launches_planned_for, SMALL_GPU, backward).result()
    chosen = plan(SMALL_GPU, "16-bit", ROWS, 1, WIDTH)
    assert (launch.grid[0], launch.block[0]) == (chosen.programs, 32 * chosen.tiling.warps)
    assert (launch.cooperative, launch.stream) == (True, STREAM)
    *arguments, _tiling, _plain = launch.arguments.values()
    unused_scratch = [0, 0]
    assert launch.parameters == [a for a in arguments if a is not None] + unused_scratch
    assert FAR in launch.parameters


def test_what_triton_refuses_to_load_is_planned_again(worker):
    optimistic = replace(SMALL_GPU, shared_memory=H100.shared_memory)
    (launch,) = worker.submit(launches_planned_for, optimistic, False).result()
    assert not plan(optimistic, "16-bit", ROWS, 1, WIDTH).tiling.exchanges
    assert launch.arguments["TILING"].exchanges
