"""The self-test launches every kernel that a call does, in each form."""

import pytest
import torch

from tests.conv.cuda_backend.test_transforms import exhaustive
from tests.conv.problems import LAYOUTS, Backend, random_problem
from tests.harness.first_use import new_machine  # noqa: F401
from tests.harness.gpu import emulate

BF16 = torch.bfloat16
# Each gives a problem, and the options of its check.
CALLS = {
    "direct": lambda: (
        random_problem(1, 32, 248, taps=4, dtype=BF16).activated("silu"),
        {"layout": LAYOUTS["channel-last"]},
    ),
    "direct-one-gradient": lambda: (
        random_problem(1, 63, 251, 7, 2, BF16).activated(None).packed([9, 242]),
        {"wanted": ["bias"], "layout": LAYOUTS["channel-last"]},
    ),
    "documents": lambda: (random_problem(1, 3, 256).packed([9, 247]), {}),
    "windows": lambda: (random_problem(2, 5, 5000, 21, 6).activated("gelu"), {}),
    "halves": lambda: (random_problem(2, 1, 2**15, dtype=BF16).activated("silu"), {}),
    "long-documents": lambda: (random_problem(1, 1, 2**14 + 9, 99).packed([9, 2**14]), {}),
}


@pytest.mark.emulated
@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize("name", ["direct", *map(exhaustive, [*CALLS][1:])])
def test_cuda_serves_a_call_only_with_tested_kernels(name):
    problem, options = CALLS[name]()
    with emulate() as gpu:
        problem.check(Backend("cuda"), **options)
    served, tested = ({kernel for kernel, _ in x} for x in (gpu.launches, gpu.trial_launches))
    assert served and served <= tested
