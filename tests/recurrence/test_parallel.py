"""`parallel` gives the sequential result: in chunks where weights forget, and else step by step."""

import pytest
import torch

from lswm_kernels import parallel_reports
from lswm_kernels.recurrence import backends
from tests.recurrence.problems import (
    Backend,
    errors,
    random_problem,
)

CPU = Backend("cpu")
WIDTH = 16


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """Sets how many rows the CPU is said to run at once, so that no test depends on its cores."""

    def set_room(rows):
        monkeypatch.setattr(backends.load("cpu"), "concurrent_rows", lambda *shape: rows)

    set_room(16)
    return set_room


def check(problem, backend=CPU, **options):
    """The error may be no larger than a few times the sequential kernel's. Returns the reports."""
    exact = problem.to(torch.float64).solve(CPU)
    sequential = errors(problem.solve(backend), exact)
    with parallel_reports() as reports:
        chunked = errors(problem.solve(backend, **{"parallel": True} | options), exact)
    floor = 16 * torch.finfo(exact["h"].dtype if problem.x.itemsize == 8 else torch.float32).eps
    assert {n: e for n, e in chunked.items() if not e <= 4 * sequential[n] + floor} == {}
    return reports


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_weights_that_forget_take_two_sweeps(room, dtype):
    room(4)
    forward, backward = check(random_problem(1, 8192, WIDTH, dtype=dtype, scale=1.0))
    assert forward == ("forward", True, 2, 4, 8192, 8192)
    assert backward == ("backward", True, 2, 4, 8192, 8192)


@pytest.mark.parametrize("steps", [1, 2, 3, 255, 1031, 4099])
@pytest.mark.parametrize("rows", [1, 3])
def test_any_length_with_every_option(steps, rows):
    problem = random_problem(rows, steps, 8, heads=2, scale=1.0).but(
        lengths=torch.tensor([steps, steps // 3, 0])[:rows],
        resets=torch.rand(rows, steps) < 0.002,
        grad_clip=0.3,
    )
    reports = check(problem)
    assert len(reports) == 2 and (steps < 1000 or all(report.converged for report in reports))
