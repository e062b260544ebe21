"""The reference against the definition, summed term by term."""

import itertools

import pytest
import torch

from tests.conv.problems import Backend, assert_accurate, random_problem


def direct(u, kernel, skip, pre_gate, post_gate, reverse_kernel, circular, backend):
    z, length = u * pre_gate, u.shape[2]

    def shifted(step):
        """z[t + step] for every t."""
        positions = torch.arange(length) + step
        return z[..., positions % length] * (circular | (positions >= 0) & (positions < length))

    y = skip[:, None] * z
    for j, tap in enumerate(kernel.unbind(1)):
        y = y + tap[:, None] * shifted(-j)
    for j, tap in enumerate(reverse_kernel.unbind(1)):
        y = y + tap[:, None] * shifted(1 + j)
    return post_gate * y


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("length", [2, 7, 16])
def test_equals_direct_convolution(length, circular):
    for taps, reverse in itertools.product([1, 3, length, 2 * length + 3], repeat=2):
        problem = random_problem(2, 3, length, taps, reverse, torch.float64, circular)
        assert_accurate(problem.exact(), problem.solve(Backend("direct"), function=direct))


def test_documents_and_shared_filters():
    problem = random_problem(1, 4, 9, reverse=5, dtype=torch.float64).shared(2).packed([4, 1, 4])

    def one_at_a_time(u, pre_gate, post_gate, kernel, reverse_kernel, resets, **others):
        taps = {"kernel": kernel[[0, 0, 1, 1]], "reverse_kernel": reverse_kernel[[0, 0, 1, 1]]}
        documents = zip(*(x.split([4, 1, 4], 2) for x in (u, pre_gate, post_gate)), strict=True)
        results = [direct(u, pre_gate=a, post_gate=b, **taps, **others) for u, a, b in documents]
        return torch.cat(results, 2)

    assert_accurate(problem.exact(), problem.solve(Backend("direct"), function=one_at_a_time))


def test_has_second_and_forward_derivatives():
    problem = random_problem(1, 2, 4, reverse=2, dtype=torch.float64)
    leaves = [x.requires_grad_() for x in problem.inputs.values()]
    function = problem.as_function(Backend("reference"))
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
