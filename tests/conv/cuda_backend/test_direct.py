"""The direct sums for short filters."""

from dataclasses import replace

import pytest
import torch

from tests.conv.cuda_backend.dry_run import launches
from tests.conv.cuda_backend.test_transforms import check_emulated, exhaustive
from tests.conv.problems import (
    LAYOUTS,
    OPTIONAL,
    ROWS,
    TAPS,
    assert_same_bits,
    random_problem,
)
from tests.harness.targets import H100, NVIDIA, RTX_4090

CHANNEL_LAST = LAYOUTS["channel-last"]


@pytest.fixture
def direct(cuda, monkeypatch):
    monkeypatch.setenv("LSWM_KERNELS_PLAN", "fft_conv:cuda:direct")
    return cuda


@pytest.mark.emulated
@pytest.mark.parametrize("layout", [CHANNEL_LAST, torch.clone], ids=["last", "first"])
def test_cuda_takes_a_short_filter_in_one_launch_each_way(layout):
    problem = random_problem(1, 32, 248, taps=4, dtype=torch.bfloat16).activated("silu")
    launched = check_emulated(problem, layout=layout)
    assert [kernel.name for kernel in launched] == ["conv_direct_forward", "conv_direct_backward"]


@pytest.mark.parametrize("backward", [False, True])
def test_no_layout_is_copied(backward):
    made = launches(H100, (8, 768, 2048), taps=7, channel_last=True)
    rows = [x for x in made[backward][2] if hasattr(x, "position_stride")]
    assert len(made) == 2 and [x.position_stride for x in rows[:3]] == [768] * 3


@pytest.mark.parametrize(
    ("taps", "channel_last", "is_direct"),
    [(3, False, True), (32, False, True), (64, False, False), (64, True, True), (256, True, False)],
)
def test_transforms_take_over_where_they_win(taps, channel_last, is_direct):
    made = launches(H100, (8, 768, 8192), taps, channel_last=channel_last)
    assert {"direct" in kernel.name for kernel, _, _ in made} == {is_direct}


@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm_{limits.arch}")
def test_16_taps_need_no_host_for_documents_of_any_length(limits):
    for taps in range(1, 17):
        options = {"packed": True, "reverse": 16 - taps, "activation": "gelu"}
        made = launches(limits, (1, 1, 2**20), taps, torch.float32, **options)
        assert ["direct" in kernel.name for kernel, _, _ in made] == [True, True]


@pytest.mark.parametrize(
    ("taps", "reverse", "activation"),
    [
        (21, 11, "gelu"),
        exhaustive(1, None, None),
        exhaustive(4, 4, "silu"),
        exhaustive(5, 1, None),
        exhaustive(17, None, "silu"),
        exhaustive(2, 40, None),
        exhaustive(64, None, "silu"),
        exhaustive(80, None, None),
    ],
)
def test_any_short_filter(direct, taps, reverse, activation):
    problem = random_problem(2, 35, 141, taps, reverse).activated(activation)
    problem.shared(7).check(direct)


def test_documents_stay_apart(direct):
    problem = random_problem(2, 4, 280, taps=7, reverse=3).activated("silu").shared(2, False)
    problem = problem.packed([1, 2, 124, 2, 40, 111], [128, 151, 1])
    clean, kept = problem.check(direct), torch.ones(2, 4, 280, dtype=torch.bool)
    for sample, begin, end in [(0, 1, 3), (0, 127, 129), (0, 169, 280), (1, 0, 128)]:
        kept[sample, :, begin:end] = False
    for rows in (*(problem.inputs[name] for name in ROWS), problem.dy):
        rows[~kept] = torch.nan
    spoiled = problem.solve(direct)
    assert_same_bits(*({name: x[name][kept] for name in ("y", *ROWS)} for x in (spoiled, clean)))


@pytest.mark.parametrize(
    "wanted", ["pre_gate", *(exhaustive(x) for x in ("u", "post_gate", *TAPS, "bias"))]
)
@pytest.mark.parametrize("activation", [None, exhaustive("silu")])
def test_one_gradient_alone(direct, wanted, activation):
    problem = random_problem(1, 3, 150, taps=3, reverse=2).activated(activation)
    problem.check(direct, wanted=[wanted])


@pytest.mark.exhaustive
@pytest.mark.parametrize("absent", [*((name,) for name in OPTIONAL), OPTIONAL], ids="-".join)
def test_optional_inputs(direct, absent):
    random_problem(2, 3, 150, taps=20, reverse=2).without(*absent).check(direct)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("transposed", torch.float16),
        *(exhaustive(x, dtype) for x in LAYOUTS for dtype in (torch.bfloat16, torch.float32)),
    ],
    ids=str,
)
def test_cuda_reads_any_strides(monkeypatch, layout, dtype):
    monkeypatch.setenv("LSWM_KERNELS_PLAN", "fft_conv:cuda:direct")
    problem = random_problem(2, 37, 131, taps=3, dtype=dtype)
    problem = replace(problem.map(LAYOUTS[layout]), dy=CHANNEL_LAST(problem.dy))
    check_emulated(problem, RTX_4090)


@pytest.mark.exhaustive
@pytest.mark.parametrize("taps", [3, 40])
def test_a_large_batch_sums_accurately(direct, taps):
    """Equal samples make rounding errors pile up, where random ones would let them cancel."""
    problem = random_problem(1, 8, 128, taps).activated(None)
    problem = problem.map(lambda x: x.expand(200, -1, -1) if x.ndim == 3 else x)
    problem.check(direct, wanted=["kernel", "bias"])
