"""What users do with an `LSWMState` between calls."""

import pytest
import torch

from lswm_kernels import LSWM, LSWMState, lswm
from lswm_kernels._core.tensors import relative_error
from tests.recurrence.problems import random_problem


@pytest.fixture(params=["lswm", "LSWM"])
def run(request):
    """(x, state) -> (y, state), at width 4."""
    if request.param == "LSWM":
        return LSWM(4, 4, 2)
    p = random_problem(1, 1, 4)
    p.weight.requires_grad_()
    return lambda x, state=None: lswm(x, p.weight, p.bias, state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_the_initial_state_is_what_none_means(dtype):
    layer = LSWM(3, 4, 2, bidirectional=True, dtype=dtype)
    x, state = torch.randn(5, 2, 3, dtype=dtype), layer.initial_state(5)
    (y, final), (expected, _) = layer(x, state), layer(x)
    assert torch.equal(y, expected)
    assert [(f.shape, f.dtype) for f in state] == [(f.shape, f.dtype) for f in final]


@pytest.mark.parametrize(
    "rows",
    [[2, 0, 2], torch.tensor([1]), torch.tensor([True, False, True]), slice(1, None), 1, []],
    ids=str,
)
def test_selected_rows_go_on_as_they_would_have(run, rows):
    first, second = torch.randn(2, 3, 5, 4)
    state = run(first)[1]
    index = [rows] if isinstance(rows, int) else rows
    y, _ = run(second[index], state.select(rows))
    assert relative_error(y, run(second, state)[0][index]) < 1e-6


def test_reset_rows_start_afresh(run):
    first, second = torch.randn(2, 3, 5, 4)
    first[1, 0, 0] = torch.nan
    state = run(first)[1]
    y, _ = run(second, state.reset(torch.tensor([False, True, False])))
    assert torch.equal(y[1], run(second)[0][1])
    assert torch.equal(y[::2], run(second, state)[0][::2])
    assert state.c[..., 1, :].isnan().all()


def test_reset_takes_only_one_boolean_for_each_row(run):
    state = run(torch.randn(3, 5, 4))[1]
    with pytest.raises(TypeError, match=r"mask must have dtype torch\.bool"):
        state.reset(torch.tensor([0, 1, 2]))
    with pytest.raises(ValueError, match=r"mask must have shape \[3\]"):
        state.reset([True])


def test_it_moves_detaches_and_can_be_stored(run, tmp_path):
    state = run(torch.randn(3, 5, 4))[1]
    moved, detached = state.to("meta", torch.float64), state.detach()
    assert isinstance(moved, LSWMState) and moved.v.is_meta and moved.v.dtype == torch.float64
    assert state.c.requires_grad and not any(field.requires_grad for field in detached)
    torch.save(detached, tmp_path / "state.pt")
    assert torch.equal(torch.load(tmp_path / "state.pt").k, state.k)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (3, 1), (3, 5)])
def test_fields_can_be_changed_in_place(run, rows, steps, grad):
    x = torch.randn(rows, steps, 4)
    with torch.set_grad_enabled(grad):
        y, state = run(x, run(x)[1])
    before = [tensor.clone() for tensor in (y, *state)]
    state.h[0].zero_()
    state.h.detach_()
    assert not state.h[0].any() and not state.h.requires_grad
    assert all(map(torch.equal, (y, *state[1:]), (before[0], *before[2:])))


def test_gradients_respect_a_field_that_was_changed_in_place(run):
    x = torch.randn(2, 3, 4, requires_grad=True)
    state = run(x)[1]
    state.c[..., 0, :] = 0
    (gradient,) = torch.autograd.grad(state.c.sum(), x)
    assert not gradient[0].any() and gradient[1].all()
