"""What the driver receives, through the real bindings."""

import ctypes
import struct
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lswm_kernels.runtime import cuda, devices
from lswm_kernels.runtime.cuda import driver
from lswm_kernels.runtime.cuda.kernel import Parameters
from tests.harness import driver as stand_in
from tests.harness.driver import FIRST_CONTEXT, Driver
from tests.harness.targets import A100, H100, MI300X
from tests.runtime.cuda_examples import example

KERNEL = example("reverse")
FIRST_STREAM = 7000  # plus the device's index


def launches(kernel=KERNEL, blocks=3, arguments=(1,), on=(0,), stream=FIRST_STREAM, **options):
    """Launches on each device of `on` in turn, with nothing loaded yet. Returns the `Driver`."""
    driver._function.cache_clear()
    driver._primary_context.cache_clear()
    seen = Driver(**options)
    seen.parameter_sizes = [*map(ctypes.sizeof, Parameters(arguments).values)]
    seen.error, seen.addresses = None, [a.data_ptr() for a in arguments if torch.is_tensor(a)]

    def stream_of(device):
        return SimpleNamespace(cuda_stream=stream + device.index)

    with (
        mock.patch.object(devices, "gpu_limits", lambda device: H100),
        mock.patch.object(torch.cuda, "current_stream", stream_of),
    ):
        try:
            for index in on:
                cuda.launch(kernel, torch.device("cuda", index), blocks, *arguments)
        except cuda.CudaError as error:
            seen.error = str(error)
    return seen


def resident_clusters(failing):
    driver.resident_clusters.cache_clear()
    driver._function.cache_clear()
    seen = Driver(failing=failing)
    with mock.patch.object(devices, "gpu_limits", lambda device: H100):
        count = cuda.resident_clusters(16, torch.device("cuda", 0))
    return count, seen.contexts


def unavailable(driver_version):
    driver.missing_software.cache_clear()
    Driver(version=driver_version)
    with mock.patch.object(devices, "gpu_limits", lambda device: H100):
        return cuda.unavailable(torch.device("cuda", 0))


@pytest.fixture(scope="module")
def process():
    pytest.importorskip("cuda.bindings.driver")
    with stand_in.process() as executor:
        yield executor


@pytest.fixture
def launch(process):
    return lambda *args, **options: process.submit(launches, *args, **options).result()


def test_arguments_arrive_in_their_c_form(launch):
    seen = launch(arguments=(torch.zeros(9)[2:], None, -(2**40), 1.5, (3, None, 2**33)))
    expected = struct.pack("<QQqfqqq", *seen.addresses, 0, -(2**40), 1.5, 3, 0, 2**33)
    assert b"".join(seen.launches[0].parameters) == expected


@pytest.mark.parametrize("cluster", [1, 4, 16])
def test_shape_shared_memory_and_cluster(launch, cluster):
    seen = launch(example("reverse", 256, 200_000, cluster), blocks=2**20)
    assert seen.error is None  # the stand-in refuses over 48 KiB unless it was asked for
    (call,), (function,) = seen.launches, seen.functions
    assert (call.grid, call.block, call.shared) == ([2**20, 1, 1], [256, 1, 1], 200_000)
    assert (call.cluster, call.cooperative) == ([cluster, 1, 1], False)
    assert (function["magic"], function["name"]) == (b"\x7fELF", "reverse")


def test_a_cooperative_launch(launch):
    (call,) = launch(replace(KERNEL, cooperative=True)).launches
    assert (call.cooperative, call.cluster) == (True, [1, 1, 1])


@pytest.mark.parametrize(("failing", "count"), [("", 7), ("cuOccupancyMaxActiveClusters", 0)])
def test_the_driver_says_how_many_large_clusters_fit(process, failing, count):
    assert process.submit(resident_clusters, failing).result() == (count, [0])


@pytest.mark.parametrize("context", [0, FIRST_CONTEXT])
def test_context_and_stream_are_the_devices_whatever_the_thread_had(launch, context):
    seen = launch(on=(1, 0, 1), context=context)
    expected = [(FIRST_CONTEXT + index, FIRST_STREAM + index) for index in (1, 0, 1)]
    assert [(call.context, call.stream) for call in seen.launches] == expected
    assert seen.contexts == [context]
    assert len(seen.functions) == 2  # one for each device


def test_torchs_default_stream_is_named_as_the_legacy_one(launch):
    """With CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1, a 0 would race with torch's own work."""
    assert launch(stream=0).launches[0].stream == 1  # CU_STREAM_LEGACY


def test_loading_relaxes_a_graph_capture_and_restores_it(launch):
    seen = launch(capturing=True)
    assert (seen.error, len(seen.launches), seen.capture_mode) == (None, 1, 0)


def test_each_failing_call_surfaces_with_its_text(launch):
    calls = set(launch().calls)
    assert {"cuInit", "cuModuleLoadData", "cuLaunchKernelEx"} < calls
    for call in calls:
        seen = launch(failing=call)
        assert f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY: the driver's own words" in seen.error
        assert seen.capture_mode == 0
        assert seen.contexts == [0] or call == "cuCtxPopCurrent"


def test_a_driver_older_than_nvrtc_is_declined(process):
    assert process.submit(unavailable, 13000).result() is None
    assert "a CUDA 11 driver" in process.submit(unavailable, 11080).result()


@pytest.mark.parametrize(
    ("limits", "reason"),
    [(None, "needs an NVIDIA GPU"), (MI300X, "AMD gfx942"), (replace(A100, arch=75), "is sm_75")],
)
def test_other_devices_are_declined(monkeypatch, limits, reason):
    monkeypatch.setattr(devices, "gpu_limits", lambda device: limits)
    assert reason in cuda.unavailable(torch.device("cuda", 0))


def test_without_the_bindings_it_imports_and_says_what_to_install():
    script = (
        "import sys, torch; sys.modules['cuda.bindings'] = None\n"
        "import lswm_kernels.recurrence.backends.cuda\n"
        "from lswm_kernels.runtime.cuda import driver\n"
        "print(driver.missing_software())"
    )
    assert 'pip install "cuda-bindings==' in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )
