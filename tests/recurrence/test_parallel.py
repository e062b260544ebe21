"""`parallel` gives the sequential result: in chunks where weights forget, and else step by step."""

import pytest
import torch

from lswm_kernels import LSWM, lswm, parallel_reports
from lswm_kernels.recurrence import backends
from lswm_kernels.runtime import devices
from tests.recurrence import hidden_memories
from tests.recurrence.problems import (
    GPU_DTYPES,
    Backend,
    assert_same_bits,
    long_memory_problem,
    random_problem,
)

CPU = Backend("cpu")
WIDTH, STRETCH = 16, 64


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """Sets how many rows a device is said to run at once, so that no test depends on that."""

    def set_room(rows):
        for name in backends.BACKENDS:
            monkeypatch.setattr(backends.BACKENDS[name], "concurrent_rows", lambda *shape: rows)

    set_room(8)
    return set_room


def worst_errors(results, exact):
    """Relative errors. For a sequence, that of each channel's worst stretch of steps."""
    found = {}
    for name, expected in exact.items():
        error, expected = results[name].double() - expected, expected.double()
        if name not in ("y", "dx"):
            found[name] = error.norm() / (expected.norm() + 1e-30)
            continue
        stretches = zip(error.split(STRETCH, 1), expected.split(STRETCH, 1), strict=True)
        each = torch.cat([e.norm(dim=1) / (size.norm(dim=1) + 1e-30) for e, size in stretches])
        found[name] = each.amax(0)
    return found


def check(problem, backend=CPU, **options):
    """No error may be much larger than the sequential kernel's. Returns the reports."""
    exact = problem.to(torch.float64).solve(CPU)
    sequential = worst_errors(problem.solve(backend), exact)
    with parallel_reports() as reports:
        chunked = worst_errors(problem.solve(backend, **{"parallel": True} | options), exact)
    floor = torch.finfo(problem.x.dtype).eps * (1 if problem.x.itemsize == 2 else 64)
    beyond = [name for name in exact if not (chunked[name] <= 4 * sequential[name] + floor).all()]
    assert {name: (chunked[name], sequential[name]) for name in beyond} == {}
    return reports


def converged(reports):
    return [report.converged for report in reports]


def test_it_is_off_by_default():
    p = random_problem(1, 2**13, 128, scale=1.0)
    with parallel_reports() as reports, torch.no_grad():
        lswm(p.x, p.weight, p.bias), LSWM(128)(p.x)
        assert reports == []
        lswm(p.x, p.weight, p.bias, parallel=None)
    assert converged(reports) == [True]


@pytest.mark.parametrize(("rows", "steps"), [(1, 1024), (5, 8192)])
def test_none_tries_only_where_it_pays(rows, steps):
    p = random_problem(rows, steps, 128, scale=1.0)
    with parallel_reports() as reports:
        lswm(p.x, p.weight, p.bias, parallel=None)
    assert reports == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_weights_that_forget_take_two_sweeps(room, dtype):
    room(4)
    forward, backward = check(random_problem(1, 16_384, WIDTH, dtype=dtype, scale=1.0))
    assert forward == ("forward", True, 2, 4, 16_384, 16_384)
    assert backward == ("backward", True, 2, 4, 16_384, 16_384)


@pytest.mark.parametrize("memory", [6, 60])
def test_weights_that_take_100_or_1000_steps_to_forget(memory):
    problem = random_problem(1, 2**16, WIDTH, scale=0.5)
    problem.bias[0], problem.bias[1] = memory / 2 - 1, 1 - memory / 2
    assert [(report.converged, report.chunks) for report in check(problem)] == [(True, 8)] * 2


def test_a_memory_that_outlasts_the_trials_gets_longer_chunks(room):
    room(1024)
    problem = random_problem(1, 2**15, WIDTH, scale=0.5)
    resets = torch.zeros(1, 2**15, dtype=torch.bool)
    resets[0, [10, -10]], problem.bias[0] = True, 6
    for report in check(problem.but(resets=resets)):
        assert report.converged and report.sweeps > 2


@pytest.mark.parametrize("dtype", GPU_DTYPES[:2], ids=str)
def test_on_every_backend(backend, dtype):
    problem = random_problem(1, 257, 24, dtype=dtype, scale=0.3)
    problem.bias[0] = -8
    assert converged(check(problem, backend)) == [True, True]


@pytest.mark.parametrize("steps", [1, 2, 3, 255, 2062, 4099])
@pytest.mark.parametrize("rows", [1, 3])
def test_any_length_with_every_option(steps, rows):
    problem = random_problem(rows, steps, 8, heads=2, scale=1.0).but(
        lengths=torch.tensor([steps - 1, steps // 3, 0])[:rows],
        resets=torch.rand(rows, steps) < 0.002,
        grad_clip=0.3,
    )
    reports = check(problem)
    assert len(reports) == 2 and (steps < 1000 or all(converged(reports)))


@pytest.mark.parametrize("past_a_boundary", [-1, 0, 1, 20, 100, 1000])
def test_a_row_may_end_anywhere(past_a_boundary):
    lengths = torch.tensor([8192, 4096 + past_a_boundary])
    problem = random_problem(2, 8192, WIDTH, scale=1.0).but(lengths=lengths)
    assert [(report.converged, report.chunks) for report in check(problem)] == [(True, 4)] * 2


@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer(recompute):
    layer, x = LSWM(8, 16, bidirectional=True, recompute=recompute), torch.randn(1, 8192, 8)

    def results(parallel):
        layer.parallel = parallel
        y, _ = layer(x, lengths=[8000])
        return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    with parallel_reports() as reports:
        torch.testing.assert_close(results(True), results(False), rtol=1e-3, atol=1e-5)
    assert converged(reports) == [True] * (2 + recompute)


def test_a_memory_in_the_sign_of_a_value_that_is_tiny_at_a_boundary(room):
    room(16)
    weight, bias, x = torch.zeros(6, 32, 32), torch.zeros(6, 32), torch.ones(2, 65_536, 32)
    bias[2:5], bias[2, 0], weight[2, 0, 0] = 0.5, 0, 2
    x[0, 100, 0], x[0, 4071:4096, 0] = -2, 0
    for options in ({}, {"parallel": None}, {"parallel": True}):
        for rows in (1, 2):
            y, _ = lswm(x[:rows], weight, bias, **options)
            assert y[0, -1, 0].item() == pytest.approx(-0.1134, abs=1e-4)


@pytest.mark.parametrize("steps", [2048, pytest.param(32_768, marks=pytest.mark.exhaustive)])
def test_a_slow_channel_between_resets_in_16_bits(backend, steps, room):
    room(steps // 256)
    torch.manual_seed(4)
    cell = LSWM(32, init="published").cells[0].requires_grad_(False)
    cell.bias[0, 0] = 1000
    problem = random_problem(1, steps, 32).but(weight=cell.weight, bias=cell.bias, state=None)
    check(problem.but(resets=torch.rand(1, steps) < 0.02).to(torch.bfloat16), backend)


@pytest.mark.parametrize("seed", range(25))
def test_hidden_memories(seed):
    check(hidden_memories.problem(seed, 4096, torch.float32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(25, 75))
def test_hidden_memories_on_every_backend(backend, seed, dtype):
    check(hidden_memories.problem(seed, 1024 if backend.emulated else 8192, dtype), backend)


@pytest.mark.parametrize("weights", ["long memory", "chaos"])
def test_weights_that_do_not_forget_cost_only_the_trial(weights):
    problem = long_memory_problem(1, 8192)
    if weights == "chaos":
        problem = random_problem(1, 8192, 64, scale=4.0).but(grad_clip=1.0)
    with parallel_reports() as reports:
        results = problem.solve(CPU, parallel=True)
    assert reports[0] == ("forward", False, 0, 0, 0, 8192)
    expected = problem.solve(CPU)
    assert_same_bits(results, {name: expected[name] for name in ("y", "c")})


def test_a_loss_on_the_last_step_alone():
    """The gradient fades through every size on its way back, and must be right at each."""
    problem = random_problem(1, 16_384, WIDTH, scale=1.0).but(dy=None)
    assert converged(check(problem)) == [True, True]


def test_nan_is_never_taken_for_agreement():
    problem = random_problem(2, 4096, WIDTH, scale=1.0).but(dstate=None)
    clean = problem.solve(CPU)
    problem.x[0, 1000, 0] = torch.nan
    results = problem.solve(CPU, parallel=True)
    assert results["y"][0, 1001:].isnan().all() and results["dx"][0].isnan().all()
    for name in ("y", "dx"):
        torch.testing.assert_close(results[name][1], clean[name][1])


def test_compiled():
    compiled = torch.compile(lswm, fullgraph=True, backend="aot_eager")
    assert (
        converged(check(random_problem(1, 2048, WIDTH, scale=1.0), function=compiled)) == [True] * 2
    )


def test_graph_capture_runs_sequentially(monkeypatch):
    problem = random_problem(1, 2048, WIDTH, scale=1.0)
    monkeypatch.setattr(devices, "is_capturing", lambda device: True)
    with parallel_reports() as reports:
        assert_same_bits(problem.solve(CPU, parallel=True), problem.solve(CPU))
    assert reports == []
