"""The recurrence beside other work on its GPU: spare SMs, and no cooperative launches."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lswm_kernels._core import dispatch
from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends.contract import Forward
from lswm_kernels.runtime.cuda import driver
from tests.harness.first_use import launched
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100, MI300X
from tests.recurrence.problems import Backend, random_problem


def planned(rows, width, heads=1, backend=None):
    """The estimate's plan in bf16, and its backend."""
    x = torch.empty(rows, 1, heads * width, dtype=torch.bfloat16, device="meta")
    call = Forward(x, x.new_empty(heads, 6, width, width), x, x)
    name = backends.choose(backend, torch.device("cuda", 0), x.dtype, width)
    return name, next(iter(backends.BACKENDS[name].plans(call).values()))


def blocks(*arguments, **options):
    _, plan = planned(*arguments, **options)
    return plan.blocks if hasattr(plan, "blocks") else plan.programs


@pytest.fixture
def several_processes():
    with mock.patch.multiple(dist, is_initialized=lambda: True, get_world_size=lambda: 8):
        yield


@pytest.fixture
def carve_out():
    yield torch._C._set_sm_carveout_experimental
    torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_torchs_carve_out_is_honoured(carve_out, backend):
    with emulate():
        assert blocks(128, 1024, backend=backend) == 128
        carve_out(20)
        assert 64 <= blocks(128, 1024, backend=backend) <= 112


def test_a_head_that_no_longer_fits_moves_to_triton(monkeypatch):
    monkeypatch.setenv("LSWM_KERNELS_SPARE_SMS", "8")
    with emulate():
        assert planned(16, 2048)[0] == "triton" and blocks(16, 2048) <= 124
        with pytest.raises(RuntimeError, match=r"124 SMs hold .* up to width 1920"):
            planned(16, 2048, backend="cuda")


@pytest.mark.parametrize(
    ("rows", "width"), [(128, 128), (28, 256), (28, 512), (128, 1024), (64, 4096)]
)
def test_nccl_gets_room_by_default(several_processes, rows, width):
    with emulate():
        assert blocks(rows, width) <= H100.multiprocessors - 32


def test_nccls_room_gives_way_to_the_head_and_to_the_user(several_processes, monkeypatch):
    with emulate():
        assert planned(16, 2048)[0] == "cuda" and blocks(16, 2048) == 128
        monkeypatch.setenv("NCCL_MAX_CTAS", "64")
        assert blocks(128, 1024) == 64
        monkeypatch.setenv("LSWM_KERNELS_SPARE_SMS", "0")
        assert blocks(128, 1024) == 128


@pytest.mark.parametrize(("clusters", "rows_per_job"), [(32, 1), (30, 2)])
def test_the_driver_says_how_many_small_clusters_fit(clusters, rows_per_job):
    with emulate(), mock.patch.object(driver, "resident_clusters", lambda *_: clusters):
        assert planned(32, 256)[1].rows_per_job == rows_per_job


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("limits", "width", "expected"),
    [
        (replace(H100, multiprocessors=18), 300, "cuda"),  # large clusters, in two waves
        (A100, 130, "triton"),
        (replace(MI300X, arch="gfx1201", cooperative=False), 40, "triton"),
        (H100, 513, "torch"),
    ],
    ids=["H100", "A100", "AMD", "wide"],
)
def test_without_cooperative_launches(monkeypatch, recwarn, limits, width, expected):
    monkeypatch.setenv("LSWM_KERNELS_COOPERATIVE", "0" if limits.cooperative else "1")
    dispatch._warn_once.cache_clear()
    with emulate(limits) as gpu:
        random_problem(5, 2, width, dtype=torch.bfloat16).check(Backend(None))
    assert ({name.partition(":")[0] for name in launched(gpu)} or {"torch"}) == {expected}
    for kernel, _ in gpu.launches:
        assert not (
            kernel.metadata.launch_cooperative_grid if expected == "triton" else kernel.cooperative
        )
    assert ["cooperative" in str(w.message) for w in recwarn] == [True] * (expected == "torch")
