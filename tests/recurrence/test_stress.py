"""Long sweeps that fill a GPU, where any of thousands of exchanges could pass a stale operand.

That would spoil a few elements of one run, which an error over all of them can miss. So each test
compares runs bit for bit.
"""

import contextlib

import pytest
import torch
from torch import bfloat16, float32

from lswm_kernels import lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence import backends
from tests.harness.pretend import GPU, pretend_gpu
from tests.recurrence.problems import assert_same_bits, random_problem

STEPS, REPEATS = 500, 20
# By the team that each takes on an H100, where each also takes most of the SMs.
CASES = {
    "grid": ("cuda", bfloat16, 16, 1024),
    "one grid on all SMs": ("cuda", bfloat16, 16, 2048),
    "grid in fp32": ("cuda", float32, 16, 768),
    "turns": ("cuda", bfloat16, 128, 1024),
    "clusters of 4": ("cuda", bfloat16, 100, 256),
    "clusters of 12": ("cuda", bfloat16, 28, 384),
    "clusters of 16": ("cuda", bfloat16, 28, 512),
    "split and resident": ("triton", bfloat16, 32, 512),
    "split and streamed": ("triton", bfloat16, 128, 1024),
}
ON_GPU = [pytest.param(case, id=name, marks=pytest.mark.gpu) for name, case in CASES.items()]


def solve(backend, x, weight, bias, dy):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y, _ = lswm(*leaves, backend=backend)
    gradients = torch.autograd.grad(y, leaves, dy)
    return dict(zip(("y", "dx", "dweight", "dbias"), (y.detach(), *gradients), strict=True))


class Sweeps:
    def __init__(self, case, steps=STEPS):
        self.backend, dtype, rows, width = case
        if reason := backends.BACKENDS[self.backend].unsupported(GPU, dtype, width):
            pytest.skip(reason)
        p = random_problem(1, 1, width, dtype=dtype, scale=1.0).to(dtype, GPU)
        self.x, self.dy = torch.randn(2, rows, steps, width, dtype=dtype, device=GPU)
        self.weight, self.bias = p.weight, p.bias

    def run(self):
        return solve(self.backend, self.x, self.weight, self.bias, self.dy)

    def assert_right_and_repeatable(self, repeats):
        first, limit = self.run(), max(1e-4, 2 * torch.finfo(self.x.dtype).eps)
        some = slice(None, None, len(self.x) // 4 + 1)  # all rows would take 20 GB in float64
        inputs = self.x[some], self.weight, self.bias, self.dy[some]
        exact = solve("reference", *(tensor.double() for tensor in inputs))
        for name in ("y", "dx"):
            assert relative_error(first[name][some], exact[name]) < limit, name
        for _ in range(repeats):
            assert_same_bits(self.run(), first)


@pytest.mark.parametrize("case", ON_GPU)
def test_every_run_gives_the_same_right_bits(case):
    Sweeps(case).assert_right_and_repeatable(REPEATS)


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_each_case_fills_an_h100(name):
    with pretend_gpu() as pretence:
        Sweeps(CASES[name], steps=2).assert_right_and_repeatable(1)
    sweeps = [blocks for kernel, blocks in pretence.gpu.launches if kernel.name.endswith("ward")]
    assert min(sweeps) >= 80


@pytest.mark.emulated
@pytest.mark.exhaustive
def test_rounding_stays_within_the_limit_over_all_steps():
    with pretend_gpu():
        Sweeps(("cuda", bfloat16, 2, 64)).assert_right_and_repeatable(0)


@pytest.mark.parametrize("case", ON_GPU)
def test_a_graph_follows_new_inputs(case):
    sweeps, graph = Sweeps(case), torch.cuda.CUDAGraph()
    with beside_current_stream() as stream:
        sweeps.run()
    with torch.cuda.graph(graph, stream=stream):
        results = sweeps.run()
    for _ in range(5):  # each replay must start from empty rings
        sweeps.x.normal_()
        graph.replay()
        assert_same_bits(results, sweeps.run())


@pytest.mark.parametrize("case", ON_GPU)
def test_beside_a_busy_stream(case):
    """The products take every SM in bursts, and the spinning kernel keeps one for longer."""
    sweeps, matrix = Sweeps(case), torch.randn(4096, 4096, dtype=bfloat16, device=GPU)
    expected = sweeps.run()
    for _ in range(5):
        with beside_current_stream():
            for _ in range(20):
                torch.mm(matrix, matrix)
                torch.cuda._sleep(10**6)
        assert_same_bits(sweeps.run(), expected)
    torch.cuda.synchronize()


@contextlib.contextmanager
def beside_current_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield stream
