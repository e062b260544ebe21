import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lswm_kernels.conv.backends import torch_fft
from tests.conv.problems import Backend, assert_accurate, random_problem


@pytest.mark.parametrize("rows", [1, 4, 11, 22])
def test_groups_that_do_not_divide_the_call(monkeypatch, rows):
    monkeypatch.setattr(torch_fft, "GROUP_POINTS", rows * 32)
    random_problem(5, 14, 32, reverse=9).shared(7).check(Backend("torch"))


@pytest.mark.parametrize("circular", [False, True])
def test_it_uses_no_real_transform_because_those_may_pair_rows(circular):
    with torch.profiler.profile() as profile:
        random_problem(2, 3, 40, reverse=9, circular=circular).solve(Backend("torch"))
    assert {event.name for event in profile.events() if "::_fft" in event.name} == {
        "aten::_fft_c2c"
    }


def test_under_a_dispatch_mode():
    problem = random_problem(2, 3, 40, reverse=9)
    with FlopCounterMode(display=False):
        results = problem.solve(Backend("torch"))
    assert_accurate(results, problem.exact())


def test_transform_sizes_are_smooth_and_close():
    for least in range(1, 5000):
        size = torch_fft.fast_size(least)
        assert least <= size <= 1.28 * least
        assert 225 % (size // (size & -size)) == 0
