"""Measured, forced and printed plans. A stand-in clock says which kernel is the fastest."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from lswm_kernels._core import tuning
from lswm_kernels.cli import main
from lswm_kernels.runtime import devices
from tests.conv import problems as conv
from tests.harness.first_use import launched, miscompiled, new_machine, restart, timed  # noqa: F401
from tests.harness.gpu import emulate
from tests.recurrence import problems as recurrence

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("new_machine")]
LSWM_SHAPE = ["lswm", "--batch-size", "2", "--length", "3", "--width", "24", "--device", "cpu"]
CONV_SHAPE = ["conv", "--batch-size", "1", "--length", "200", "--width", "2", "--taps", "5"]


@pytest.fixture(autouse=True)
def no_self_test(monkeypatch, new_machine):  # noqa: F811
    monkeypatch.setenv("LSWM_KERNELS_SELF_TEST", "0")


def benchmark():
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)


def sweeps(backend=None, **options):
    """The kernels that serve a call, which is checked against float64."""
    with emulate(**options) as gpu:
        recurrence.random_problem(2, 3, 24).check(recurrence.Backend(backend))
    return [name for name in launched(gpu) if "pack" not in name]


def transforms():
    with emulate() as gpu:
        conv.random_problem(1, 2, 200, taps=5).check(conv.Backend(None))
    return {2 << dict(kernel.defines)["LOG_SIZE"] for kernel, _ in gpu.launches}


CUDA, TRITON = ([f"{b}:lswm_forward", f"{b}:lswm_backward"] for b in ("cuda", "triton"))


def test_without_a_measurement_the_estimate_decides_and_nothing_is_timed():
    with mock.patch.object(devices, "seconds", side_effect=AssertionError):
        assert sweeps() == CUDA


def test_benchmark_mode_times_once_and_later_processes_take_the_winner(monkeypatch):
    with benchmark(), timed("lswm:triton:resident32x8"):
        assert len(sweeps()) > 4
    for mode in (benchmark, contextlib.nullcontext):
        restart()
        with mode(), mock.patch.object(devices, "seconds", side_effect=AssertionError):
            assert sweeps() == TRITON
    assert sweeps("cuda") == CUDA
    monkeypatch.setenv("LSWM_KERNELS_PLAN", "estimate")
    assert sweeps() == CUDA


def test_timing_a_named_backend_does_not_make_it_the_default():
    with benchmark(), timed("lswm:triton:resident32x8"):
        sweeps("triton")
    restart()
    assert sweeps() == CUDA


def test_a_graph_capture_times_nothing_and_leaves_that_for_later():
    with benchmark(), timed("lswm:triton:resident32x8"):
        with mock.patch.object(devices, "is_capturing", lambda device: True):
            assert sweeps() == CUDA
        assert sweeps()[-1] == TRITON[-1]


def test_an_unsound_kernel_cannot_win(monkeypatch):
    monkeypatch.setenv("LSWM_KERNELS_SELF_TEST", "1")
    edit = miscompiled("triton:")
    with benchmark(), timed("lswm:triton:resident32x8"):
        with pytest.warns(UserWarning, match="lswm:triton:resident32x8 is left out"):
            sweeps(edit=edit)
        assert sweeps(edit=edit) == CUDA


def test_if_the_estimates_plan_fails_the_fastest_other_one_serves(monkeypatch, capsys):
    seconds = tuning._seconds

    def fails_first(name, *rest):
        return math.inf if name == "lswm:cuda:cluster1x1" else seconds(name, *rest)

    with (
        benchmark(),
        timed("lswm:cuda:cluster1x2"),
        mock.patch.object(tuning, "_seconds", fails_first),
    ):
        sweeps()
    restart()
    monkeypatch.setenv("LSWM_KERNELS_PRINT_PLANS", "1")
    with benchmark(), mock.patch.object(devices, "seconds", side_effect=AssertionError):
        assert sweeps() == CUDA
    assert capsys.readouterr().err.count("cluster1x2 (measured)") == 2


def test_the_command_stores_the_recurrences_winner(capsys):
    with emulate(), timed("lswm:triton:resident32x8"):
        assert main(["tune", *LSWM_SHAPE]) == 0
    printed = capsys.readouterr().out
    assert printed.count("lswm:cuda:cluster1x1") == printed.count("lswm:triton:resident32x8") == 2
    restart()
    assert sweeps() == TRITON
    with emulate(), timed("lswm:cuda:cluster1x2"):  # it measures anew
        assert main(["tune", *LSWM_SHAPE]) == 0
    assert sweeps() == CUDA


@pytest.mark.parametrize(("winner", "sizes"), [("cuda:fft256", {256}), ("torch:fft", set())])
def test_the_command_stores_the_convolutions_winner(winner, sizes):
    assert transforms() != sizes
    with emulate(), timed(f"fft_conv:{winner}"):
        assert main(["tune", *CONV_SHAPE, "--device", "cpu"]) == 0
    restart()
    assert transforms() == sizes


def test_the_command_needs_a_gpu(capsys):
    assert main(["tune", *LSWM_SHAPE]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_each_choice_is_printed_once_and_can_be_forced(monkeypatch, capsys):
    monkeypatch.setenv("LSWM_KERNELS_PRINT_PLANS", "1")
    sweeps(), sweeps()
    forward, backward = capsys.readouterr().err.splitlines()
    assert forward.endswith("B = 2, T up to 4, 1 × width 24: lswm:cuda:cluster1x1 (estimated)")
    assert "lswm backward, float32" in backward
    plans = "lswm:cuda:grid32x8, lswm:triton:resident32x8, fft_conv:cuda:fft256"
    monkeypatch.setenv("LSWM_KERNELS_PLAN", plans)
    assert sweeps() == TRITON and transforms() == {256}
    assert capsys.readouterr().err.count("(forced)") == 4


@pytest.mark.parametrize(
    ("plan", "message"),
    [("lswm:cuda:grid32x8", "can run only as lswm:cuda:cluster1x1"), ("grid32x8", "such as")],
)
def test_a_forced_plan_that_cannot_run_is_an_error(monkeypatch, plan, message):
    monkeypatch.setenv("LSWM_KERNELS_PLAN", plan)
    with pytest.raises(ValueError, match=message):
        sweeps()
