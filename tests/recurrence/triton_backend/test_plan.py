"""The Triton launch plan, which needs neither Triton nor a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lswm_kernels.recurrence.backends import triton as backend
from lswm_kernels.recurrence.backends.triton.plan import (
    WIDEST,
    candidates,
    concurrent_rows,
    plan,
    shortlist,
)
from lswm_kernels.runtime import devices
from tests.harness.targets import A100, H100, MI300X, NVIDIA, RTX_4090

CPU = torch.device("cpu")
H100_SLICE = replace(H100, multiprocessors=16)  # the smallest MIG instance
LAPTOP = replace(RTX_4090, multiprocessors=20, l2_cache=2**21)
each_target = pytest.mark.parametrize(
    "limits",
    [*NVIDIA, MI300X, H100_SLICE, LAPTOP],
    ids=lambda limits: f"{limits.arch}x{limits.multiprocessors}",
)
each_arithmetic = pytest.mark.parametrize("arithmetic", ["16-bit", "tf32", "fp32"])


@each_target
@each_arithmetic
def test_a_model_meets_few_tilings(limits, arithmetic):
    for width in (64, 128, 768, 4096):
        batches = [*range(1, 70), *range(70, 10_000, 331)]
        assert len({plan(limits, arithmetic, batch, 1, width).tiling for batch in batches}) <= 8


@pytest.mark.parametrize("batch", [128, 512, 5000])
@pytest.mark.parametrize("width", [512, 1024, 2048, 4096])
def test_a_large_batch_uses_the_whole_device(batch, width):
    assert plan(H100, "16-bit", batch, 1, width).programs >= 128


def test_the_widest_heads_get_a_square_tile_at_large_batches():
    tiling = plan(H100, "16-bit", 128, 1, 4096).tiling
    assert (tiling.features, tiling.rows) == (64, 64)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from([*NVIDIA, MI300X, H100_SLICE, LAPTOP]),
    st.sampled_from(["16-bit", "tf32", "fp32"]),
    *(st.integers(1, most) for most in (2**31, 12, 4096)),
)
def test_any_shape_has_a_plan_that_fits(limits, arithmetic, batch, heads, width):
    chosen = plan(limits, arithmetic, batch, heads, width)
    tiling = chosen.tiling
    assert (chosen.parts - 1) * tiling.features < width
    assert width <= chosen.parts * tiling.features <= tiling.padded(width)
    assert tiling.padded(width) % tiling.depth == 0
    assert tiling.split == (chosen.parts > 1)
    assert tiling.depth == tiling.padded(width) or not tiling.resident
    assert tiling in candidates(limits, arithmetic, width)
    assert tiling.shared_memory <= limits.shared_memory
    assert 1 <= chosen.teams <= heads * -(-batch // tiling.rows)
    assert chosen.programs <= limits.multiprocessors * (1 if tiling.split else 8)


@pytest.mark.parametrize(
    ("limits", "arithmetic", "widest"),
    [
        (H100, "16-bit", 128),
        (H100, "tf32", 64),
        (H100, "fp32", 64),
        (A100, "16-bit", 64),
        (A100, "fp32", 64),
        (RTX_4090, "16-bit", 64),
        (RTX_4090, "fp32", 32),
        (MI300X, "16-bit", 32),
    ],
)
def test_one_program_holds_a_head_while_it_fits(limits, arithmetic, widest):
    assert not plan(limits, arithmetic, 32, 1, widest).tiling.exchanges
    assert plan(limits, arithmetic, 32, 1, widest + 1).tiling.exchanges


def test_shared_memory_is_used_to_the_byte():
    needed = plan(H100, "16-bit", 32, 1, 128).tiling.shared_memory
    assert not plan(replace(H100, shared_memory=needed), "16-bit", 32, 1, 128).tiling.exchanges
    assert plan(replace(H100, shared_memory=needed - 1), "16-bit", 32, 1, 128).tiling.exchanges


@each_target
@each_arithmetic
def test_a_wide_head_spreads_over_the_device_and_streams_its_weights_once(limits, arithmetic):
    chosen = plan(limits, arithmetic, 8, 1, 4096)
    assert chosen.teams == 1
    assert chosen.programs > limits.multiprocessors / 4


def test_many_rows_need_no_barrier():
    assert plan(A100, "16-bit", 8, 1, 128).parts > 1
    assert plan(A100, "16-bit", 100_000, 1, 128).parts == 1


def test_concurrent_rows():
    assert concurrent_rows(H100, "16-bit", 1, 128) == 132 * 8
    assert concurrent_rows(H100, "16-bit", 6, 128) == 22 * 8
    assert concurrent_rows(H100, "16-bit", 1000, 128) == 8


def test_the_widest_head():
    assert shortlist(H100, "16-bit", 1, WIDEST)
    assert not shortlist(H100, "16-bit", 1, WIDEST + 1)


@pytest.mark.parametrize(
    ("limits", "dtype", "width", "reason"),
    [
        (None, torch.float32, 8, "GPU, and these are on cpu"),
        (replace(A100, arch=75), torch.float16, 8, "sm_75"),
        (replace(MI300X, arch="gfx906"), torch.float16, 8, "gfx906"),
        (H100, torch.float64, 8, "not torch.float64"),
        (LAPTOP, torch.float32, 2**14, "width 16384"),
    ],
)
def test_unsupported_says_why(monkeypatch, limits, dtype, width, reason):
    monkeypatch.setattr(devices, "gpu_limits", lambda device: limits)
    monkeypatch.setattr(backend, "_missing_software", lambda: None)
    assert reason in backend.unsupported(CPU, dtype, width)


def test_without_a_compiler(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "install gcc" in backend._missing_software.__wrapped__()


def test_without_the_headers_of_python(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(backend.sysconfig, "get_path", lambda *name: "/nowhere")
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert "install python3-dev" in backend._missing_software.__wrapped__()
    (tmp_path / "Python.h").touch()
    assert backend._missing_software.__wrapped__() is None


def test_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        f"import {backend.__name__} as backend; print(backend._missing_software())"
    )
    assert b"Triton is not installed" in subprocess.check_output([sys.executable, "-c", program])
