"""The plan at each of its thresholds."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32

from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends import cuda
from lswm_kernels.recurrence.backends.contract import Forward
from lswm_kernels.recurrence.backends.cuda import kernels, plan
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100, MI300X, NVIDIA, RTX_4090, RTX_5090
from tests.recurrence.problems import GPU_DTYPES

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
    assert (layout.width, layout.blocks) == (padded, cluster)


@pytest.mark.parametrize(
    ("rows", "heads", "rows_per_job", "features", "blocks"),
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
def test_rows_spread_over_the_sms(rows, heads, rows_per_job, features, blocks):
    chosen = plan.plan(H100, bfloat16, rows, heads, 128)
    assert (chosen.rows_per_job, chosen.layout.features) == (rows_per_job, features)
    assert chosen.blocks == blocks


@pytest.mark.parametrize(
    ("rows", "width", "clusters", "padded", "blocks", "cooperative"),
    [
        (16, 512, 7, 512, 16, False),
        (28, 257, 7, 384, 12, False),
        (29, 512, 7, 512, 16, True),  # a second wave of clusters would be slower
        (16, 512, 0, 512, 32, True),  # the device schedules no cluster this large
        (16, 768, 0, 768, 24, True),
        (16, 1536, 0, 1536, 96, True),
        (16, 2048, 0, 2048, 128, True),
    ],
)
def test_wide_heads_on_an_h100(rows, width, clusters, padded, blocks, cooperative):
    layout = plan.plan(H100, bfloat16, rows, 1, width, clusters).layout
    assert (layout.width, layout.blocks, layout.cooperative) == (padded, blocks, cooperative)


@pytest.mark.parametrize(
    ("rows", "heads", "rows_per_job", "waves"),
    [(120, 1, 4, 1), (121, 1, 5, 1), (64, 2, 5, 1), (240, 1, 8, 1), (241, 1, 4, 3), (400, 1, 7, 2)],
)
def test_eight_seats_spare_clusters_a_wave(rows, heads, rows_per_job, waves):
    chosen = plan.plan(H100, bfloat16, rows, heads, 256, clusters=30)
    assert (chosen.rows_per_job, -(-chosen.jobs // 30)) == (rows_per_job, waves)


@pytest.mark.parametrize(
    ("rows", "teams", "turns", "rows_per_turn"),
    [(32, 4, 1, 8), (33, 4, 2, 5), (128, 4, 4, 8), (256, 4, 8, 8), (257, 4, 5, 7)],
)
def test_many_rows_take_turns_in_few_waves(rows, teams, turns, rows_per_turn):
    chosen = plan.plan(H100, bfloat16, rows, 1, 1024)
    assert (chosen.teams, chosen.turns, chosen.rows_per_turn) == (teams, turns, rows_per_turn)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(NVIDIA), st.sampled_from(GPU_DTYPES), st.data())
def test_every_plan_covers_its_rows_and_fits_its_device(target, dtype, data):
    limits = replace(target, multiprocessors=data.draw(st.integers(1, target.multiprocessors)))
    width = data.draw(st.integers(1, plan.widest(limits, dtype)))
    rows, heads = data.draw(st.integers(1, 5000)), data.draw(st.integers(1, 40))
    clusters = data.draw(st.integers(0, 8)) if plan.large_cluster(limits, dtype, width) else 0
    chosen = plan.plan(limits, dtype, rows, heads, width, clusters)
    layout, jobs_per_head = chosen.layout, chosen.jobs // heads
    assert width <= layout.width < max(width + 128, 2 * width)
    assert (jobs_per_head - 1) * chosen.rows_per_job < rows <= jobs_per_head * chosen.rows_per_job
    assert chosen.rows_per_turn <= layout.seats and layout.takes_turns == (chosen.turns > 1)
    if layout.cooperative:  # all its blocks must run at once
        assert 1 <= chosen.teams <= chosen.jobs and chosen.blocks <= limits.multiprocessors
    else:
        assert chosen.teams == chosen.jobs and (layout.blocks <= 8 or chosen.teams <= clusters)
    backward, options = data.draw(st.booleans()), data.draw(st.booleans())
    room = kernels.storage(layout, limits, backward, options)
    assert room.shared_bytes <= limits.shared_memory and room.shared_tiles >= 0
    if dtype != float32 or layout.cooperative:
        in_l2 = layout.tiles - room.register_tiles - room.shared_tiles
        assert 0 <= in_l2 <= 3 * (layout.cooperative and options)


@pytest.mark.parametrize("width", [32, 128, 256, 768])
@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm{limits.arch}")
def test_concurrent_rows_fill_most_of_the_gpu_at_once(limits, width):
    chosen = plan.plan(limits, bfloat16, plan.concurrent_rows(limits, bfloat16, 1, width), 1, width)
    room = limits.multiprocessors * chosen.layout.blocks_per_sm
    assert chosen.rows_per_job == chosen.layout.seats and chosen.teams == chosen.jobs
    assert 0.7 * room <= chosen.blocks <= room


@pytest.mark.parametrize(
    ("limits", "dtype", "width", "reason"),
    [
        (H100, bfloat16, 2048, None),
        (H100, bfloat16, 2049, "up to width 2048, not 2049"),
        (H100, float32, 897, "up to width 896, not 897"),
        (A100, float16, 1665, "up to width 1664, not 1665"),
        (RTX_4090, float16, 1409, "up to width 1408, not 1409"),
        (replace(H100, multiprocessors=114), bfloat16, 2048, "up to width 1792"),
        (replace(H100, multiprocessors=16), bfloat16, 1024, "up to width 512"),  # a MIG slice
        (H100, torch.float64, 8, "not torch.float64"),
        (MI300X, bfloat16, 8, "AMD"),
    ],
)
def test_what_is_not_covered_falls_to_triton(monkeypatch, limits, dtype, width, reason):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends.BACKENDS["triton"], "unsupported", lambda *arguments: None)
    with emulate(limits):
        answer = cuda.unsupported(GPU, dtype, width)
        assert answer is None if reason is None else reason in answer
        assert backends.choose(None, GPU, dtype, width) == ("triton" if reason else "cuda")


def test_too_many_steps_are_refused():
    x = torch.zeros(1, 1, 2).expand(1, 2**31, 2)
    weight, bias, state = torch.zeros(1, 6, 2, 2), torch.zeros(1, 6, 2), torch.zeros(1, 5, 2)
    with emulate(), pytest.raises(ValueError, match="up to 2,000,000,000 steps"):
        cuda.forward(Forward(x, weight, bias, state))
