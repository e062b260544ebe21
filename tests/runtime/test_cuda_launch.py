"""What the driver receives, through the real bindings."""

import struct
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from lswm_kernels.runtime import cuda, devices
from tests.harness import cuda_driver
from tests.harness.cuda_driver import FIRST_CONTEXT, FIRST_STREAM
from tests.harness.targets import A100, MI300X
from tests.runtime.cuda_examples import example

KERNEL = example("reverse")
UNTOUCHED_THREAD = {"context": "0", "capture_mode": "0"}


@pytest.fixture(scope="module")
def process():
    with cuda_driver.start() as executor:
        yield executor


@pytest.fixture
def launch(process):
    def run(kernel=KERNEL, blocks=3, arguments=(1,), **options):
        return process.submit(cuda_driver.launches, kernel, blocks, arguments, **options).result()

    return run


def test_arguments_arrive_in_their_c_form(launch):
    outcome = launch(arguments=(torch.zeros(9)[2:], None, -(2**40), 1.5, (3, None, 2**33)))
    (call,) = outcome.calls("cuLaunchKernelEx")
    expected = struct.pack("<QQqfqqq", *outcome.addresses, 0, -(2**40), 1.5, 3, 0, 2**33)
    assert outcome.error is None
    assert call["parameters"] == expected.hex()


@pytest.mark.parametrize(("cluster", "attribute"), [(1, None), (4, "4,1,1")])
def test_shape_shared_memory_and_cluster(launch, cluster, attribute):
    outcome = launch(example("reverse", 256, 200_000, cluster), blocks=2**20)
    (call,) = outcome.calls("cuLaunchKernelEx")
    assert outcome.error is None  # the stand-in refuses over 48 KiB unless it was asked for
    assert (call["grid"], call["block"], call["shared"]) == ("1048576,1,1", "256,1,1", "200000")
    assert call.get("cluster") == attribute
    assert outcome.calls("cuModuleLoadData") == [{"elf": "1"}]
    assert outcome.calls("cuModuleGetFunction") == [{"name": "reverse"}]


@pytest.mark.parametrize(("current", "after"), [(-1, 0), (0, FIRST_CONTEXT)])
def test_context_and_stream_are_the_devices_whatever_the_thread_had(launch, current, after):
    outcome = launch(on=(1, 0, 1), current=current)
    assert outcome.error is None
    seen = [(int(c["context"]), int(c["stream"])) for c in outcome.calls("cuLaunchKernelEx")]
    assert seen == [(FIRST_CONTEXT + index, FIRST_STREAM + index) for index in (1, 0, 1)]
    assert int(outcome.thread["context"]) == after
    assert len(outcome.calls("cuModuleLoadData")) == 2  # once for each device


def test_torchs_default_stream_is_named_as_the_legacy_one(launch):
    """With CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1, a 0 would race with torch's own work."""
    (call,) = launch(stream=0).calls("cuLaunchKernelEx")
    assert call["stream"] == "1"  # CU_STREAM_LEGACY


def test_first_use_during_graph_capture(launch):
    outcome = launch(capturing=True)
    assert outcome.error is None
    assert len(outcome.calls("cuLaunchKernelEx")) == 1
    assert outcome.thread == UNTOUCHED_THREAD


def test_each_failing_call_surfaces_with_its_text(launch):
    calls = {call for call, _ in launch().journal}
    assert len(calls) == 10
    for call in calls:
        outcome = launch(failing=call)
        expected = f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY: the driver's own words"
        assert expected in outcome.error
        assert outcome.thread == UNTOUCHED_THREAD


def test_a_driver_older_than_nvrtc_is_declined(process):
    assert process.submit(cuda_driver.unavailable, 13000).result() is None
    assert "a CUDA 11 driver" in process.submit(cuda_driver.unavailable, 11080).result()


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
        "import lswm_kernels.recurrence.backends.cuda.backend\n"
        "from lswm_kernels.runtime.cuda import driver\n"
        "print(driver.missing_software())"
    )
    assert 'pip install "cuda-bindings==' in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )
