"""The reference against the author's own results, and against what its options mean."""

import torch

from lswm_kernels import LSWMEncoder, lswm
from lswm_kernels._core.tensors import relative_error
from tests.recurrence import rounding
from tests.recurrence.problems import DATA, errors, random_problem


def reference(*arguments, **options):
    return lswm(*arguments, backend="reference", **options)


def test_matches_the_published_model(native_or_reference):
    case = torch.load(DATA / "published_lswm.pt", weights_only=True)
    device = native_or_reference.device
    model = LSWMEncoder(18, 24, backend=native_or_reference.name, device=device)
    model.load_state_dict(case["state_dict"])
    output = model(case["tokens"].to(device))
    output.backward(case["grad_output"].to(device))
    assert relative_error(output, case["output"]) < 1e-5

    found = LSWMEncoder(18, 24)
    found.load_state_dict(case["grads"])
    for parameter, expected in zip(model.parameters(), found.parameters(), strict=True):
        assert relative_error(parameter.grad, expected) < 1e-4


def test_heads_run_on_their_own():
    p = random_problem(2, 5, 4, heads=3, dtype=torch.float64)
    alone = [reference(*head)[0] for head in zip(p.x.chunk(3, 2), p.weight, p.bias, strict=True)]
    assert relative_error(reference(p.x, p.weight, p.bias)[0], torch.cat(alone, 2)) < 1e-14


def test_lengths_give_each_row_alone():
    p = random_problem(3, 4, 5, dtype=torch.float64)
    y, state = reference(p.x, p.weight, p.bias, lengths=[0, 1, 3])
    for row, length in enumerate([0, 1, 3]):
        y_alone, state_alone = reference(p.x[row, None, :length], p.weight, p.bias)
        assert relative_error(y[row, :length], y_alone[0]) < 1e-14
        assert relative_error(torch.stack(state)[:, row], torch.cat(state_alone)) < 1e-14
        assert not y[row, length:].any()


def test_resets_give_each_document_alone():
    p = random_problem(1, 5, 5, dtype=torch.float64)
    y, _ = reference(p.x, p.weight, p.bias, p.state, resets=torch.arange(5)[None] == 2)
    first, _ = reference(p.x[:, :2], p.weight, p.bias, p.state)
    second, _ = reference(p.x[:, 2:], p.weight, p.bias)
    assert relative_error(y, torch.cat([first, second], 1)) < 1e-14


def test_autograd_agrees_with_the_backward_formulas():
    problem = random_problem(3, 7, 5, heads=2, dtype=torch.float64).but(
        lengths=torch.tensor([7, 0, 4]), resets=torch.rand(3, 7) < 0.3, grad_clip=0.2
    )
    assert max(errors(rounding.solve(problem), problem.exact()).values()) < 1e-13


def test_has_second_and_forward_derivatives():
    p = random_problem(1, 3, 2, dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (p.x, p.weight, p.bias)]
    assert torch.autograd.gradgradcheck(lambda *a: reference(*a)[0], inputs)
    assert torch.autograd.gradcheck(lambda *a: reference(*a)[0], inputs, check_forward_ad=True)
