import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lswm_kernels.recurrence.backends import cuda
from lswm_kernels.runtime import devices
from tests.harness.gpu import emulate
from tests.recurrence.problems import Backend


@pytest.fixture(
    params=[
        pytest.param(
            Backend("cuda", emulated=True), id="cuda-emulated", marks=pytest.mark.emulated
        ),
        pytest.param(Backend("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.gpu("cuda")),
    ]
)
def running(request):
    """Yields the backend, planned so that rows share a team. A real GPU keeps its architecture."""

    @contextlib.contextmanager
    def run(variant):
        if request.param.emulated:
            with emulate(variant.limits):
                yield request.param
            return
        device = torch.device("cuda", torch.cuda.current_device())
        real = devices.gpu_limits(device)
        shared_memory = min(real.shared_memory, variant.limits.shared_memory)
        multiprocessors = min(real.multiprocessors, variant.multiprocessors)
        limits = replace(real, shared_memory=shared_memory, multiprocessors=multiprocessors)
        with mock.patch.object(devices, "gpu_limits", lambda device: limits):
            if reason := cuda.unsupported(device, variant.dtype, variant.width):
                pytest.skip(reason)
            yield request.param

    return run
