"""`recompute` gives the same gradients from far fewer saved values."""

import pytest
import torch

from lswm_kernels import lswm, parallel_reports
from lswm_kernels.recurrence.schedules import recompute
from tests.recurrence.problems import GPU_DTYPES, Backend, assert_within, random_problem


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(recompute, "_SMALLEST_SEGMENT", 1)


def saved_bytes(x, weight, bias, **options):
    """Beyond the inputs themselves and the initial state."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        lswm(x, weight, bias, **options)
    inputs = {tensor.data_ptr() for tensor in (x, weight, bias)}
    state = (len(x), 5, x.shape[2])
    return sum(t.nbytes for t in saved if t.data_ptr() not in inputs and t.shape != state)


@pytest.mark.parametrize("dtype", GPU_DTYPES[:2], ids=str)
def test_on_every_backend(backend, dtype, small_segments, monkeypatch):
    monkeypatch.setattr(recompute, "_SHORTEST_SEGMENT", 3)
    problem = random_problem(2, 10, 24, dtype=dtype).but(
        lengths=torch.tensor([10, 5]), resets=torch.arange(10).expand(2, -1) == 6, grad_clip=2.0
    )
    problem.check(backend, recompute=True)


@pytest.mark.parametrize("steps", [1, 63, 128, 129, 1000, 2049, 3000])
def test_any_length(native, small_segments, steps):
    problem = random_problem(3, steps, 8, heads=2, scale=1.0)
    expected = problem.solve(native, parallel=False)
    results = problem.solve(native, recompute=True)
    assert_within(results, expected, dict.fromkeys(expected, 1e-5))


def test_with_parallel(small_segments, monkeypatch):
    monkeypatch.setattr(recompute, "_MOST_SEGMENTS", 3)
    problem = random_problem(2, 6144, 16, scale=1.0)
    with parallel_reports() as reports:
        results = problem.solve(Backend("cpu"), recompute=True, parallel=True)
    assert [report.converged for report in reports] == [True] * 9
    expected = problem.solve(Backend("cpu"), parallel=False)
    assert_within(results, expected, dict.fromkeys(expected, 1e-5))


@pytest.mark.parametrize("steps", [5, 128, 4096])
def test_saved_values(native, small_segments, steps):
    p = random_problem(2, steps, 16).to(torch.float32, native.device)
    inputs = (p.x, p.weight.requires_grad_(), p.bias)
    assert saved_bytes(*inputs, backend=native.name) == 8 * p.x.nbytes
    assert saved_bytes(*inputs, backend=native.name, recompute=True) <= p.x.nbytes / 8
    with torch.no_grad():
        assert saved_bytes(*inputs, backend=native.name) == 0


def test_16_bit_input_is_not_saved_as_a_wide_copy(native, small_segments):
    p = random_problem(2, 4096, 16).to(torch.bfloat16, native.device)
    inputs = (p.x.requires_grad_(), p.weight, p.bias)
    assert saved_bytes(*inputs, backend=native.name, recompute=True) <= p.x.nbytes / 4


def test_four_million_steps_keep_segments_small():
    x = torch.empty(1, 2**22, 128, device="meta")
    assert 8 * x.nbytes / recompute.segment_count(x) <= x.nbytes / 4
