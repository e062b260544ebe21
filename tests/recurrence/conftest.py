"""Fixtures that run a test on each backend: emulated here, and for real where there is a GPU."""

import contextlib

import pytest

from tests.harness.gpu import emulate
from tests.recurrence.problems import Backend

CPU = pytest.param(Backend("cpu"), id="cpu")
TORCH = pytest.param(Backend("torch"), id="torch")
REFERENCE = pytest.param(Backend("reference"), id="reference")
EMULATED = [
    pytest.param(Backend(name, emulated=True), id=f"{name}-emulated", marks=pytest.mark.emulated)
    for name in ("triton", "cuda")
]
ON_GPU = [
    pytest.param(Backend(name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu(name))
    for name in ("triton", "cuda")
]


def running(backend):
    return emulate() if backend.emulated else contextlib.nullcontext()


def backend_fixture(name, params):
    @pytest.fixture(name=name, params=params)
    def fixture(request):
        with running(request.param):
            yield request.param

    return fixture


backend = backend_fixture("backend", [CPU, TORCH, *EMULATED, *ON_GPU])
# For long sequences, and for what is written once above the backends.
native = backend_fixture("native", [CPU, *ON_GPU])
native_or_reference = backend_fixture("native_or_reference", [REFERENCE, CPU, *ON_GPU])
