"""Fixtures that run a test on each backend: emulated here, and for real where there is a GPU."""

import contextlib
from dataclasses import replace

import pytest

from tests.conv.problems import Backend
from tests.harness.gpu import emulate
from tests.harness.targets import H100

REFERENCE = pytest.param(Backend("reference"), id="reference")
CPU = pytest.param(Backend("cpu"), id="cpu")
TORCH = pytest.param(Backend("torch"), id="torch")
TORCH_ON_GPU = pytest.param(Backend("torch", "cuda"), id="torch-gpu", marks=pytest.mark.gpu)
EMULATED = pytest.param(Backend("cuda"), id="cuda-emulated", marks=pytest.mark.emulated)
ON_GPU = pytest.param(Backend("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.gpu("cuda"))


def backend_fixture(name, params):
    @pytest.fixture(name=name, params=params)
    def fixture(request):
        emulated = request.param == Backend("cuda")
        # One multiprocessor makes teams take several rows in turn, as they do in a large call.
        with emulate(replace(H100, multiprocessors=1)) if emulated else contextlib.nullcontext():
            yield request.param

    return fixture


backend = backend_fixture("backend", [REFERENCE, CPU, TORCH, TORCH_ON_GPU, EMULATED, ON_GPU])
fused = backend_fixture("fused", [CPU, TORCH, TORCH_ON_GPU, EMULATED, ON_GPU])
cuda = backend_fixture("cuda", [EMULATED, ON_GPU])
# For what is written once above the backends.
native = backend_fixture("native", [CPU, ON_GPU])
# For tests that would compile CUDA kernels of their own, which takes seconds each.
SLOWLY_EMULATED = pytest.param(
    *EMULATED.values, id=EMULATED.id, marks=[*EMULATED.marks, pytest.mark.exhaustive]
)
costly = backend_fixture("costly", [CPU, TORCH, TORCH_ON_GPU, SLOWLY_EMULATED, ON_GPU])
