"""Each size of transform and each form of launch, in both directions."""

from dataclasses import replace

import pytest
import torch

from tests.conv.problems import ROWS, Backend, random_problem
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


def defined(kernels, name, macro):
    return {dict(kernel.defines)[macro] for kernel in kernels if kernel.name == f"conv_{name}"}


@pytest.mark.emulated
@pytest.mark.parametrize("log_size", range(6, FIRST_THREE_PASS), ids="cuda-{}".format)
def test_each_size_on_chip(log_size):
    length = 2**log_size
    problem = random_problem(
        3 if log_size > 11 else 17, 2, length, reverse=length, dtype=torch.bfloat16
    )
    kernels = check_emulated(problem.without("skip"))
    for name in ("forward", "backward"):
        assert defined(kernels, name, "LOG_SIZE") == {log_size}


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
    kernels = check_emulated(random_problem(1, 1, length, reverse=length).without("skip"))
    (levels,), (inner,) = (
        defined(kernels, "split_rows", "LEVELS"),
        defined(kernels, "backward", "LOG_SIZE"),
    )
    assert levels + inner == log_size


@pytest.mark.emulated
@pytest.mark.parametrize("log_size", [13, 14, exhaustive(22)], ids="cuda-{}".format)
def test_99_kb_of_shared_memory(log_size):
    problem = random_problem(
        2 if log_size < 22 else 1, 1, 2**log_size, dtype=torch.bfloat16
    ).without("skip")
    kernels = check_emulated(problem, RTX_4090)
    assert any(dict(kernel.defines)["BY_PLANES"] for kernel in kernels)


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
def test_cuda_takes_rows_and_filters_in_groups(cached_rows, forwards):
    """Three filters have two rows each, once the short document is set aside."""
    problem = random_problem(1, 6, 2**15).shared(3).packed([7, 2**15 - 7])
    limits = replace(H100, l2_cache=cached_rows * 2**18 * 4 // 3 + 1)
    kernels = check_emulated(problem, limits, multiprocessors=1 if cached_rows == 1 else 4)
    assert sum(kernel.name == "conv_forward" for kernel in kernels) == forwards + 1
