"""`recompute` gives the same gradients from far fewer saved values."""

import pytest
import torch

from lswm_kernels import LSWM, lswm, parallel_reports
from lswm_kernels.recurrence import functional as resolve
from tests.recurrence.problems import GPU_DTYPES, Backend, assert_within, random_problem


@pytest.fixture
def segments(monkeypatch):
    """Sets the number of segments. A test's input is too small to be cut up otherwise."""
    return lambda count: monkeypatch.setattr(resolve, "segment_count", lambda x: count)


def saved_bytes(x, weight, bias, **options):
    """Beyond x itself, the parameters and the initial state."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        lswm(x, weight, bias, **options)
    others = (weight.shape, bias.shape, (len(x), 5, x.shape[2]))
    return sum(t.nbytes for t in saved if t.data_ptr() != x.data_ptr() and t.shape not in others)


@pytest.mark.parametrize("dtype", GPU_DTYPES[:2], ids=str)
def test_on_every_backend(backend, dtype, segments):
    segments(3)
    problem = random_problem(2, 10, 24, dtype=dtype).but(
        lengths=torch.tensor([10, 5]), resets=torch.arange(10).expand(2, -1) == 6, grad_clip=2.0
    )
    problem.check(backend, recompute=True)


@pytest.mark.parametrize(("steps", "count"), [(1, 1), (128, 2), (129, 2), (1000, 15), (3000, 32)])
def test_any_length(native, segments, steps, count):
    segments(count)
    problem = random_problem(3, steps, 8, heads=2, scale=1.0)
    expected = problem.solve(native)
    results = problem.solve(native, recompute=True)
    assert_within(results, expected, dict.fromkeys(expected, 1e-5))


def test_with_parallel(segments):
    segments(3)
    problem = random_problem(2, 6144, 16, scale=1.0)
    with parallel_reports() as reports:
        results = problem.solve(Backend("cpu"), recompute=True, parallel=True)
    assert [report.converged for report in reports] == [True] * 9
    expected = problem.solve(Backend("cpu"))
    assert_within(results, expected, dict.fromkeys(expected, 1e-5))


def test_a_layer_that_scales_its_input(segments):
    segments(3)
    layer, x = LSWM(6, heads=2, dtype=torch.float64), torch.randn(2, 10, 6, dtype=torch.float64)
    x.requires_grad_()

    def gradients(recompute):
        layer.recompute = recompute
        return torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()])

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("dtype", GPU_DTYPES[:2], ids=str)
@pytest.mark.parametrize(("rows", "steps"), [(2, 5), (2048, 256)])
def test_saved_values(native, rows, steps, dtype):
    """In 16 bits too, where a CPU's wider copy of x must not be what is kept."""
    p = random_problem(1, 1, 16).to(dtype, native.device)
    x = p.x.expand(rows, steps, -1).contiguous()
    inputs = (x, p.weight.requires_grad_(), p.bias)
    assert saved_bytes(*inputs, backend=native.name) >= 8 * x.nbytes
    assert saved_bytes(*inputs, backend=native.name, recompute=True) <= x.nbytes / 6
    with torch.no_grad():
        assert saved_bytes(*inputs, backend=native.name) == 0


def test_four_million_steps_keep_segments_small():
    x = torch.empty(1, 2**22, 128, device="meta")
    assert 8 * x.nbytes / resolve.segment_count(x) <= x.nbytes / 4
