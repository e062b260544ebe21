"""A GPU's limits, from the properties that each build of torch exposes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lswm_kernels.runtime import devices
from lswm_kernels.runtime.devices import gpu_limits
from tests.harness import driver
from tests.harness.targets import H100, KIB, MI300X, NVIDIA

# ROCm builds have no opt-in limit, and give an AMD GPU a compute capability too.
CUDA = {"minor": 0, "shared_memory_per_block": 48 * KIB, "shared_memory_per_block_optin": 232_448}
ROCM = {"minor": 4, "shared_memory_per_block": 65_536, "gcnArchName": "gfx942:sramecc+:xnack-"}


@pytest.mark.parametrize(("hip", "own", "gpu"), [(None, CUDA, H100), ("7.1", ROCM, MI300X)])
def test_limits_on_each_build(monkeypatch, hip, own, gpu):
    properties = SimpleNamespace(
        name="Model",
        major=9,
        multi_processor_count=gpu.multiprocessors,
        L2_cache_size=gpu.l2_cache,
        **own,
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(devices, "_ask_driver", lambda index: (False, "580"))
    expected = replace(gpu, cooperative=False, identity="Model, driver 580")
    assert gpu_limits.__wrapped__(torch.device("cuda", 0)) == expected


def ask_stand_in(cooperative):
    driver.Driver(version=12080).cooperative = cooperative
    return devices._ask_driver(0)


def test_the_driver_says_its_release_and_whether_launches_can_be_cooperative():
    with driver.process() as process:
        for cooperative in (False, True):
            answer, release = process.submit(ask_stand_in, cooperative).result()
            assert answer == cooperative and "12080" in release


@pytest.mark.gpu
def test_the_table_of_targets_agrees_with_this_gpu():
    limits = gpu_limits(torch.device("cuda", 0))
    listed = {gpu.arch: gpu.shared_memory for gpu in (*NVIDIA, MI300X)}
    if limits.arch not in listed:
        pytest.skip(f"{limits.arch} is not a target")
    assert limits.shared_memory == listed[limits.arch]
