import os
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lswm_kernels.recurrence import backends

LARGE_GPU_BYTES = 9 * 2**30


def pytest_configure():
    # For the workers and other children: threads that spin on busy cores stall each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        torch.set_num_threads(1)
    os.environ["LSWM_KERNELS_PLAN"] = "estimate"  # whatever this machine has been tuned to
    # NVIDIA's containers turn TF32 on. The tests that want it ask for it.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    torch.set_float32_matmul_precision("highest")


def pytest_runtest_setup(item):
    """`gpu("cuda")` and `gpu("triton")` also need a GPU on which that backend runs."""
    for marker in item.iter_markers("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        for name in marker.args:
            if reason := backends.BACKENDS[name].unsupported(
                torch.device("cuda", 0), torch.float32, 1
            ):
                pytest.skip(reason)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def large_gpu_memory(request):
    """Tests with this marker take turns among the workers, and give their memory back."""
    if not all(map(request.node.get_closest_marker, ("large_gpu_memory", "gpu"))):
        yield
        return
    with FileLock(Path(tempfile.gettempdir(), f"lswm-kernels-gpu-{os.getppid()}.lock")):
        if torch.cuda.mem_get_info()[0] < LARGE_GPU_BYTES:
            pytest.skip(f"needs {LARGE_GPU_BYTES >> 30} GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()
