"""The CPU kernels' own paths: instruction sets, register tiles, and ways of sharing work."""

import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lswm_kernels.recurrence.backends import cpu as arguments
from lswm_kernels.recurrence.backends import cpu as backend
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.cpu import Plan, plan
from lswm_kernels.runtime import cpu
from tests.c_structs import assert_cpu_structs
from tests.recurrence.problems import Backend, assert_same_bits, assert_within, random_problem

CPU = Backend("cpu")
SOURCES = Path(__file__).parents[2] / "csrc" / "cpu"
BUILDS = ["baseline", "avx2", "avx512"]


@pytest.fixture(scope="session")
def avx512_shapes(tmp_path_factory):
    """AVX-512's vectors and tiles in plain instructions, so that any machine runs them."""
    path = tmp_path_factory.mktemp("cpu") / "wide.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wno-psabi", "-DLSWM_VECTOR_BYTES=64", "-o", path]
    sources = SOURCES.glob("recurrence/*.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources], check=True)
    return path


@pytest.fixture(params=[*BUILDS, "avx512_shapes"])
def build(request, monkeypatch):
    if request.param not in BUILDS:
        path = request.getfixturevalue(request.param)
    elif BUILDS.index(request.param) <= BUILDS.index(cpu.instruction_set()):
        path = Path(cpu.__file__).with_name(f"liblswm_{request.param}.so")
    else:
        pytest.skip("this processor lacks it")
    loaded = ctypes.PyDLL(str(path))
    monkeypatch.setattr(cpu, "library", lambda: loaded)


@contextlib.contextmanager
def two_threads():
    """Not around the reference, whose many small operations crawl when the cores are shared."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_the_library_was_built():
    assert cpu.unavailable() is None


def test_the_arguments_are_laid_out_as_in_c():
    structs = {
        "LswmForward": arguments.ForwardArguments,
        "LswmBackward": arguments.BackwardArguments,
    }
    assert_cpu_structs("cpu/recurrence/lswm.h", structs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_every_tile(build, dtype, packed, monkeypatch):
    monkeypatch.setattr(backend, "plan", lambda *shape: Plan(1, 1, packed, False))
    shapes = [(rows, 35) for rows in (*range(1, 14), 49)]
    shapes += [(rows, 70) for rows in (4, 5, 13)] + [(49, 161), (7, 259)]
    for rows, width in [*shapes, *itertools.product((1, 2, 3), (1, 64, 161))]:
        random_problem(rows, 2, width, dtype=dtype).check(CPU)


@pytest.mark.parametrize("crew_size", [1, 2])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_every_way_of_sharing(monkeypatch, groups, crew_size, packed):
    problem = random_problem(7, 70, 70, heads=3, dtype=torch.float64, scale=1.0).but(
        lengths=torch.tensor([70, 3, 0, 70, 69, 40, 2]), resets=torch.rand(7, 70) < 0.05
    )
    monkeypatch.setattr(backend, "plan", lambda *shape: Plan(groups, crew_size, packed, True))
    with two_threads():
        results, again = problem.solve(CPU), problem.solve(CPU)
    exact = problem.exact()
    assert_within(results, exact, problem.limits(exact))
    assert_same_bits(again, results)


def test_a_crew_gives_the_bits_of_one_thread_however_many_helpers_come(monkeypatch):
    """With a crew of 3 or 9 on two threads, the leader must take back the other pieces."""
    problem = random_problem(2, 150, 200, scale=1.0).but(resets=torch.rand(2, 150) < 0.05)
    results = []
    for crew_size in (1, 2, 3, 9):
        monkeypatch.setattr(backend, "plan", lambda *_, n=crew_size: Plan(1, n, True, True))
        with two_threads():
            results.append(problem.solve(CPU))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [  # rows, steps, heads, width, threads
        ((32, 1024, 1, 128, 2), Plan(2, 1, True, True)),
        ((32, 1024, 3, 128, 2), Plan(2, 1, True, True)),
        ((32, 1024, 8, 128, 8), Plan(1, 1, True, True)),
        ((1, 1024, 1, 128, 8), Plan(1, 2, True, True)),
        ((1, 1024, 1, 64, 8), Plan(1, 1, True, True)),
        ((1, 1024, 1, 512, 8), Plan(1, 8, True, True)),
        ((32, 8, 1, 4096, 2), Plan(1, 2, False, True)),
        ((1, 1, 1, 128, 8), Plan(1, 1, False, False)),
    ],
)
def test_plan(shape, expected):
    assert plan(*shape) == expected


@pytest.mark.parametrize("crew_size", [1, 2])
def test_denormals_are_flushed_only_inside(monkeypatch, crew_size):
    """A new host thread makes torch start its workers inside the kernel, to inherit its flags."""
    problem = random_problem(4, 900, 32, scale=1.0).but(dy=None)
    problem.bias[0] = 3
    monkeypatch.setattr(backend, "plan", lambda *shape: Plan(2, crew_size, True, True))

    @two_threads()
    def run():
        return problem.solve(CPU, parallel=False)["dx"].abs(), torch.full((2**20,), 1e-37) / 1000

    with ThreadPoolExecutor(1) as fresh:
        size, denormals = fresh.submit(run).result()
    assert size[:, -1].all() and not size[:, 0].any()
    assert size[size > 0].min() >= torch.finfo(torch.float32).tiny
    assert denormals.all()


@pytest.mark.parametrize("crew_size", [1, 2])
def test_more_heads_than_one_wave_holds(monkeypatch, crew_size):
    problem = random_problem(3, 4, 2, heads=515, dtype=torch.float64, scale=1.0)
    monkeypatch.setattr(backend, "plan", lambda *shape: Plan(2, crew_size, True, True))
    problem.check(CPU)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_narrow_heads_take_little_memory():
    program = """
import torch, lswm_kernels
def peak_kib(heads):
    x, weight, bias = torch.randn(1, 2, heads), torch.randn(heads, 6, 1, 1), torch.ones(heads, 6, 1)
    lswm_kernels.lswm(x, weight.requires_grad_(), bias, backend="cpu")[0].sum().backward()
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak_kib(2)
print(peak_kib(50_000) - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", program]))
    assert growth < 50_000  # a KiB a head, where its padded weights alone would take 1.5 to 25


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "sharing",
    [Plan(1, 1, True, False), Plan(2, 1, True, True), Plan(1, 2, True, True)],
    ids=["one_thread", "rows", "features"],
)
def test_ctrl_c_ends_a_call_that_would_take_days(monkeypatch, direction, sharing):
    """The signal's handler returns the first time, and then the call must go on."""
    monkeypatch.setattr(backend, "plan", lambda *shape: sharing)
    problem = random_problem(2, 3, 64)
    endless = torch.zeros(8 * 64).expand(2, 10**12, -1)
    weight, state = problem.weight.view(1, 6, 64, 64), torch.zeros(2, 5, 64)
    handled = []

    def handler(*_):
        handled.append(True)
        if len(handled) == 2:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)

    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    with two_threads(), pytest.raises(KeyboardInterrupt):
        if direction == "forward":
            backend.forward(Forward(endless[..., :64], weight, problem.bias, state))
        else:
            backend.backward(Backward(endless, weight, problem.bias, state, state))
    signal.signal(signal.SIGVTALRM, before)
    problem.check(CPU)


@pytest.mark.compile
@pytest.mark.skipif(not shutil.which("x86_64-w64-mingw32-g++"), reason="needs MinGW")
def test_the_sources_compile_for_windows():
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Werror"]
    subprocess.run(["x86_64-w64-mingw32-g++", *flags, *SOURCES.rglob("*.cpp")], check=True)
