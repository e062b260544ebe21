"""The CPU kernels' own paths: instruction sets, sizes of transform, threads and transposed rows."""

import ctypes
import math
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lswm_kernels import fft_conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.backends import cpu as backend
from lswm_kernels.runtime import cpu
from tests.c_structs import assert_cpu_structs
from tests.conv.problems import (
    LAYOUTS,
    ROWS,
    TAPS,
    TOLERANCE,
    Backend,
    assert_same_bits,
    random_problem,
)

CPU = Backend("cpu")
BUILDS = ["baseline", "avx2", "avx512"]


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    if BUILDS.index(request.param) > BUILDS.index(cpu.instruction_set()):
        pytest.skip("this processor lacks it")
    loaded = ctypes.PyDLL(str(Path(cpu.__file__).with_name(f"liblswm_{request.param}.so")))
    monkeypatch.setattr(cpu, "library", lambda: loaded)


def test_the_arguments_are_laid_out_as_in_c():
    structs = {"ConvForward": backend.ConvForward, "ConvBackward": backend.ConvBackward}
    assert_cpu_structs("cpu/conv/conv.h", structs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_size_of_transform(build, dtype):
    """Without a reverse kernel, the taps are real too."""
    for length in (odd << log for odd in (4, 5, 6) for log in range(3, 12)):
        random_problem(2, 4, length, dtype=dtype).without("skip").check(CPU)
        random_problem(2, 4, length - 1, reverse=length, dtype=dtype).without("skip").check(CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_an_activation_and_its_slope_are_accurate_at_every_point(build, activation, dtype):
    a = torch.linspace(-10, 10, 4001, dtype=dtype)
    u, wide = a.clone().requires_grad_(), a.double()
    value = fft_conv(u[None, None], a.new_ones(1, 1), activation=activation, backend="cpu")
    (slope,) = torch.autograd.grad(value.sum(), u)
    if activation == "silu":
        p, rise = wide.sigmoid(), wide.sigmoid() * (-wide).sigmoid()
    else:
        p, rise = torch.erfc(-wide / 2**0.5) / 2, torch.exp(-wide * wide / 2) / math.tau**0.5
    exact, exact_slope = wide * p, p + wide * rise
    # In the lower tail, rounding a alone would cost up to a² epsilons.
    limit = torch.finfo(dtype).eps * (4 + 2 * a * a)
    assert ((value - exact).abs() <= limit * exact.abs()).all()
    assert ((slope - exact_slope).abs() <= 4 * torch.finfo(dtype).eps).all()


@pytest.mark.parametrize("circular", [False, True])
def test_each_count_of_taps_around_the_direct_form(build, circular):
    for taps in range(1, 53, 3):
        for length in (taps, taps + 9, 2100):
            random_problem(2, 8, length, taps, taps // 4, circular=circular).check(CPU)


@pytest.mark.parametrize(("length", "taps"), [(1000, 100), (20_000, 300), (2**18 + 5, None)])
def test_rows_longer_than_a_transform_or_a_cache(length, taps):
    random_problem(1, 2, length, taps, 50).without("skip").check(CPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(build, dtype):
    u = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).expand(1, 6, -1)
    gains = torch.tensor([[1], [1.5], [0.5], [1 + 2**-8], [1 + 2**-11], [0.001]])
    y = fft_conv(u, gains, backend="cpu")
    torch.testing.assert_close(y, (u * gains).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("filters", [1, 3, 12])
@pytest.mark.parametrize("taps", [4, 700])
def test_every_way_of_sharing_the_work(monkeypatch, threads, filters, taps):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    problem = random_problem(2, 12, 700, taps, reverse=2).shared(filters)
    problem.check(CPU)
    problem.packed([700], [300, 20, 380]).check(CPU)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("taps", [4, 40])
def test_an_activation_in_documents_of_several_windows(monkeypatch, threads, taps):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    problem = random_problem(2, 3, 5000, taps, reverse=2).activated("silu").shared(1)
    problem.packed([5000], [1500, 20, 3480]).check(CPU)
    replace(problem, circular=True).check(CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("filters", "own_skips"), [(150, True), (50, True), (50, False)])
def test_channel_last_rows_in_several_slabs(build, monkeypatch, dtype, filters, own_skips):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    problem = random_problem(2, 150, 4099, 15, 2, dtype).shared(filters, own_skips)
    problem = problem.activated("silu") if own_skips else problem
    expected = problem.solve(CPU)
    assert_same_bits(problem.solve(CPU, layout=LAYOUTS["channel-last"]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("taps", "reverse"), [(4, None), (16, None), (1, 15)])
def test_few_taps_on_channel_last_input(build, monkeypatch, taps, reverse, activation, dtype):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    problem = random_problem(2, 42, 300, taps, reverse, dtype).activated(activation)
    packed = problem.shared(6, own_skips=taps == 4).packed([300], [1, 2, 150, 17, 130])
    for each in (problem, packed, replace(problem, circular=True)):
        each.check(CPU, layout=LAYOUTS["channel-last"])
        each.but(u=LAYOUTS["channel-last"](each.inputs["u"])).check(CPU)


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("wanted", [*ROWS, *TAPS, "bias"])
def test_one_gradient_alone_on_channel_last_input(wanted, activation):
    problem = random_problem(2, 20, 140, taps=4, reverse=2).activated(activation)
    problem.check(CPU, wanted=[wanted], layout=LAYOUTS["channel-last"])


def test_a_bad_channel_or_document_spoils_no_other_on_channel_last_input():
    problem = random_problem(1, 20, 200, taps=4, reverse=2).activated("silu").packed([70, 3, 127])
    clean, bad = problem.solve(CPU, layout=LAYOUTS["channel-last"]), torch.zeros(1, 20, 200).bool()
    bad[0, 5] = bad[0, :, 70:73] = True
    for rows in (*(problem.inputs[name] for name in ROWS), problem.dy):
        rows[bad] = torch.nan
    spoiled = problem.solve(CPU, layout=LAYOUTS["channel-last"])
    assert_same_bits(*({name: x[name][~bad] for name in ("y", *ROWS)} for x in (spoiled, clean)))


def test_a_long_sum_of_equal_rows_is_accurate():
    for length in (8, 64):
        problem = random_problem(1, 2, length)
        problem.map(lambda x: x.expand(5000, -1, -1) if x.ndim == 3 else x).check(CPU)


@pytest.mark.parametrize(("length", "taps"), [(4096, 4096), (256, 256), (300, 4)])
@pytest.mark.parametrize(
    "scales",
    [
        {"kernel": 1e-33},
        {"kernel": 1e-38},
        {"u": 1e-37},
        {"dy": 1e-37},
        {"post_gate": 1e-37},
        {"u": 1e-18, "kernel": 1e-18},
        {"u": 1e-20, "dy": 1e-19},
        {"u": 1e-20, "pre_gate": 1e-20, "post_gate": 1e30},
        {"u": 1e33},
        {"u": 1e16, "dy": 1e16},
        {"kernel": 1e36},
    ],
    ids=str,
)
def test_tiny_and_huge_values_are_as_accurate_as_on_torch(monkeypatch, length, taps, scales):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    problem = random_problem(2, 2, length, taps).without("skip")
    scaled = {name: x * scales.get(name, 1) for name, x in problem.inputs.items()}
    problem = replace(problem.but(**scaled), dy=problem.dy * scales.get("dy", 1))
    exact, ours, torchs = problem.exact(), problem.solve(CPU), problem.solve(Backend("torch"))
    for name in exact:
        limit = max(TOLERANCE[torch.float32], 1.5 * relative_error(torchs[name], exact[name]))
        assert relative_error(ours[name], exact[name]) <= limit, name


def test_a_row_that_decays_through_the_denormals():
    problem, decay = random_problem(2, 2, 4096), torch.exp(-0.1 * torch.arange(4096))
    problem = problem.but(kernel=problem.inputs["kernel"] * decay)
    replace(problem, dy=problem.dy * decay.flip(0)).check(CPU)
    assert torch.tensor(1e-40) * 2 > 0  # the thread no longer flushes


def test_ctrl_c_ends_a_call_that_would_take_hours():
    rows = torch.zeros(2**12).expand(2**12, 2**16, -1)
    call = backend.Call(rows, torch.zeros(1, 2**12))

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        backend.forward(call._replace(kernel=call.kernel.expand(2**16, -1)), rows)
    signal.signal(signal.SIGVTALRM, before)
    random_problem(2, 3, 64).check(CPU)
