"""The plan at each of its thresholds."""

import itertools

import pytest
import torch
from torch import bfloat16, float16, float32

from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends.cuda import backend as cuda
from lswm_kernels.recurrence.backends.cuda import plan
from lswm_kernels.recurrence.call import Forward
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100, MI300X, NVIDIA, RTX_5090
from tests.recurrence.cuda_backend.variants import variants

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("limits", "dtype", "width", "padded", "cluster"),
    [
        (H100, bfloat16, 1, 32, 1),
        (H100, bfloat16, 32, 32, 1),
        (H100, bfloat16, 33, 64, 1),
        (H100, float32, 64, 64, 1),
        (H100, float32, 65, 128, 2),
        (A100, float32, 65, 128, 1),
        (H100, float16, 128, 128, 1),
        (H100, float16, 129, 256, 4),
        (RTX_5090, float32, 256, 256, 4),
    ],
)
def test_width_thresholds(limits, dtype, width, padded, cluster):
    layout = plan.plan(limits, dtype, 1, 1, width).layout
    assert (layout.width, layout.cluster) == (padded, cluster)


@pytest.mark.parametrize(
    ("rows", "heads", "rows_per_team", "features", "blocks"),
    [
        (32, 1, 1, 1, 32),
        (132, 1, 1, 1, 132),
        (133, 1, 2, 1, 67),
        (264, 1, 2, 1, 132),
        (265, 1, 3, 2, 89),
        (528, 1, 4, 2, 132),
        (529, 1, 4, 2, 133),
        (16, 6, 1, 1, 96),
        (23, 6, 2, 1, 72),
        (1, 200, 1, 1, 200),
    ],
)
def test_rows_spread_over_the_sms(rows, heads, rows_per_team, features, blocks):
    chosen = plan.plan(H100, bfloat16, rows, heads, 128)
    assert (chosen.rows_per_team, chosen.layout.features) == (rows_per_team, features)
    assert chosen.blocks == blocks


@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm{limits.arch}")
def test_concurrent_rows_fill_most_of_the_gpu_at_once(limits):
    for variant, heads in itertools.product(variants(limits, [bfloat16, float32]), [1, 3]):
        rows = plan.concurrent_rows(limits, variant.dtype, heads, variant.width)
        chosen = plan.plan(limits, variant.dtype, rows, heads, variant.width)
        room = limits.multiprocessors * chosen.layout.blocks_per_sm
        assert chosen.rows_per_team == chosen.layout.rows == plan.MOST_ROWS
        assert 0.8 * room <= chosen.blocks <= room


@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm{limits.arch}")
def test_16_bit_weights_stay_on_chip_and_buffers_fit(limits):
    for variant in variants(limits, [bfloat16, float32]):
        for options in itertools.product([False, True], repeat=3):
            kernel = variant.sweep(*options)
            defines = dict(kernel.defines)
            assert kernel.shared_memory <= limits.shared_memory
            assert defines["SHARED_TILES"] >= 0
            if variant.dtype == bfloat16:
                assert defines["REGISTER_TILES"] + defines["SHARED_TILES"] == variant.layout.tiles
                assert defines["LOOKAHEAD"] >= 2


@pytest.mark.parametrize(
    ("limits", "dtype", "width", "reason"),
    [
        (H100, float32, 256, None),
        (A100, float16, 128, None),
        (H100, bfloat16, 257, "up to width 256, not 257"),
        (A100, bfloat16, 129, "on sm_80 it takes heads up to width 128, not 129"),
        (H100, torch.float64, 8, "not torch.float64"),
        (MI300X, bfloat16, 8, "AMD"),
    ],
)
def test_what_is_not_covered_falls_to_triton(monkeypatch, limits, dtype, width, reason):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends.load("triton"), "unsupported", lambda *arguments: None)
    with emulate(limits):
        answer = cuda.unsupported(GPU, dtype, width)
        assert answer is None if reason is None else reason in answer
        assert backends.choose(None, GPU, dtype, width) == ("triton" if reason else "cuda")


def test_too_many_steps_are_refused():
    x = torch.zeros(1, 1, 2).expand(1, 2**31, 2)
    weight, bias, state = torch.zeros(1, 6, 2, 2), torch.zeros(1, 6, 2), torch.zeros(1, 5, 2)
    with emulate(), pytest.raises(ValueError, match="up to 2,000,000,000 steps"):
        cuda.forward(Forward(x, weight, bias, state))
