"""Each size of transform and each form of launch, in both directions."""

from dataclasses import replace

import pytest
import torch

from lswm_kernels import fft_conv
from lswm_kernels.conv.backends.cuda import kernels, plan
from tests.conv.problems import ROWS, Backend, assert_accurate, random_problem
from tests.harness.executor.parser import ExecutionError
from tests.harness.gpu import emulate
from tests.harness.targets import H100, RTX_4090

FIRST_THREE_PASS = 15


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def check_emulated(problem, limits=H100, multiprocessors=1, **options):
    """Checks accuracy and counts bank conflicts. Returns the kernels launched."""
    with emulate(
        replace(limits, multiprocessors=multiprocessors), count_bank_conflicts=True
    ) as emulator:
        problem.check(Backend("cuda"), **options)
    assert emulator.bank_conflicts == {}
    return [kernel for kernel, _ in emulator.launches]


def leaning(problem):
    """With one channel, dbias is a single sum, which may nearly cancel if dy is only noise."""
    return replace(problem, dy=problem.dy + problem.inputs["post_gate"] / 16)


def defined(launched, name, macro):
    return {dict(kernel.defines)[macro] for kernel in launched if kernel.name == f"conv_{name}"}


@pytest.mark.emulated
@pytest.mark.parametrize("log_size", range(6, FIRST_THREE_PASS), ids="cuda-{}".format)
def test_each_size_on_chip(log_size):
    length = 2**log_size
    problem = random_problem(
        3 if log_size > 11 else 17, 2, length, reverse=length, dtype=torch.bfloat16
    )
    launched = check_emulated(problem.without("skip"))
    for name in ("forward", "backward"):
        assert defined(launched, name, "LOG_SIZE") == {log_size}


@pytest.mark.emulated
@pytest.mark.parametrize(
    "length",
    [
        pytest.param(
            2**log + step, id=f"cuda-{2**log + step}", marks=[pytest.mark.exhaustive] * (log > 11)
        )
        for log in range(6, FIRST_THREE_PASS)
        for step in (-1, 1)
    ],
)
def test_either_side_of_each_size(length):
    check_emulated(random_problem(2, 2, length, reverse=length).without("skip"))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "log_size", [15, 17, *map(exhaustive, [16, 18, 19, 20, 21, 22])], ids="cuda-{}".format
)
def test_each_size_in_three_passes(log_size):
    length = 2**log_size
    launched = check_emulated(random_problem(1, 1, length, reverse=length).without("skip"))
    (levels,), (inner,) = (
        defined(launched, "split_rows", "LEVELS"),
        defined(launched, "backward", "LOG_SIZE"),
    )
    assert levels + inner == log_size


@pytest.mark.emulated
@pytest.mark.parametrize("log_size", [13, 14, exhaustive(22)], ids="cuda-{}".format)
def test_99_kb_of_shared_memory(log_size):
    problem = random_problem(
        2 if log_size < 22 else 1, 1, 2**log_size, dtype=torch.bfloat16
    ).without("skip")
    launched = check_emulated(problem, RTX_4090)
    assert any(dict(kernel.defines)["BY_PLANES"] for kernel in launched)


@pytest.mark.parametrize(
    ("length", "taps", "reverse", "circular"),
    [(2**14 + 1, None, 300, False), (30_000, 29_000, 1000, True), (100_001, 31_000, 500, False)],
    ids=["padded", "circular", "overlap-save"],
)
def test_three_passes_in_every_framing(cuda, length, taps, reverse, circular):
    random_problem(1, 2, length, taps, reverse, torch.float16, circular).check(cuda)


@pytest.mark.parametrize("wanted", [*ROWS, "kernel"])
@pytest.mark.parametrize(
    ("batch", "length"), [(9, 2048), (1, 2**15)], ids=["on-chip", "three-pass"]
)
def test_one_gradient_alone_across_warps(cuda, batch, length, wanted):
    dtype = torch.bfloat16 if length == 2048 else torch.float32
    random_problem(batch, 1, length, dtype=dtype).check(cuda, wanted=[wanted])


@pytest.mark.emulated
@pytest.mark.parametrize(("cached_rows", "forwards"), [(1, 6), (4, 2)])
def test_cuda_takes_rows_and_filters_in_groups(monkeypatch, cached_rows, forwards):
    """Three filters have two rows each, once the short document is set aside."""
    monkeypatch.setattr(plan, "MOST_PIPELINE_LEVELS", 0)  # as for rows above a million
    problem = random_problem(1, 6, 2**15).shared(3).packed([7, 2**15 - 7])
    limits = replace(H100, l2_cache=cached_rows * 2**18 * 4 // 3 + 1)
    launched = check_emulated(problem, limits, multiprocessors=1 if cached_rows == 1 else 4)
    assert sum(kernel.name == "conv_forward" for kernel in launched) == forwards + 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("length", "taps", "activation"),
    [
        (2**15, 2**15, None),
        exhaustive(2**15 - 4097, 20_000, "silu"),
        exhaustive(2**14 + 2, 2**14 + 1, "gelu"),
    ],
)
def test_cuda_keeps_rows_of_two_halves_on_chip(monkeypatch, length, taps, activation):
    monkeypatch.setenv("LSWM_KERNELS_PLAN", "fft_conv:cuda:halves32768")
    problem = random_problem(1, 2, length, taps).shared(1)
    problem = problem.activated(activation) if activation else problem
    assert check_forward(problem) == ["conv_half_spectra", "conv_halves"]


def check_forward(problem, multiprocessors=1):
    """Returns the names of the kernels launched."""
    inputs = {"circular": problem.circular, "activation": problem.activation, **problem.inputs}
    limits = replace(H100, multiprocessors=multiprocessors)
    with emulate(limits, count_bank_conflicts=True) as emulator:
        assert_accurate({"y": fft_conv(**inputs, backend="cuda")}, problem.exact())
    assert emulator.bank_conflicts == {}
    return [kernel.name for kernel, _ in emulator.launches]


@pytest.mark.emulated
@pytest.mark.parametrize("waits", [True, False])
def test_cuda_pipeline_orders_blocks_that_run_at_once(monkeypatch, waits):
    """The executor runs blocks together only in a cooperative launch. Six jobs share four slots."""
    pipeline = kernels.pipeline

    def together(*arguments):
        kernel = pipeline(*arguments)
        defines = dict(kernel.defines) | {"RESIDENT_BLOCKS": 1}
        return replace(kernel, cooperative=True, defines=tuple(defines.items()))

    monkeypatch.setattr(kernels, "pipeline", together)
    monkeypatch.setenv("LSWM_KERNELS_PLAN", "fft_conv:cuda:pipeline65536")
    problem = random_problem(3, 2, 2**15).shared(1)
    if waits:
        assert check_forward(problem, multiprocessors=5)[2:] == ["conv_pipeline"]
        return
    unordered = emulate(edit=lambda ptx: ptx.replace("red.release.gpu", "red.relaxed.gpu"))
    with unordered, pytest.raises(ExecutionError, match="race"):
        fft_conv(**problem.inputs, backend="cuda")


@pytest.mark.parametrize(
    ("length", "taps", "circular", "activation"),
    [
        exhaustive(2**15, None, False, "silu"),
        exhaustive(2**16 + 1, None, False, None),
        exhaustive(30_000, 29_000, True, "gelu"),
        exhaustive(100_001, 31_000, False, "silu"),
    ],
)
def test_three_passes_with_a_bias(cuda, length, taps, circular, activation):
    problem = random_problem(1, 1, length, taps, circular=circular).without("skip")
    leaning(problem).activated(activation).check(cuda)


@pytest.mark.exhaustive
@pytest.mark.emulated
@pytest.mark.parametrize("log_size", range(6, FIRST_THREE_PASS))
def test_cuda_activation_at_each_size_on_chip(log_size):
    problem = random_problem(3, 2, 2**log_size, dtype=torch.bfloat16).activated("gelu")
    assert len(check_emulated(problem)) == 5
