"""What only a real GPU can show."""

from dataclasses import replace

import pytest
import torch

from lswm_kernels import fft_conv
from tests.conv.problems import GPU_DTYPES, Backend, assert_accurate, random_problem

pytestmark = pytest.mark.gpu("cuda")

GPU = Backend("cuda", "cuda")


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("log_size", range(6, 23))
def test_each_size(log_size, dtype):
    """Two million values give each team several rows in turn."""
    length = 2**log_size
    channels = max(1, min(24, 2**19 // length))
    batch = max(1, 2**21 // (channels * length))
    random_problem(batch, channels, length, reverse=length, dtype=dtype).without("skip").check(GPU)


def run(problem):
    """y and the gradients, with nothing that waits for the device."""
    leaves = {name: x.detach().requires_grad_() for name, x in problem.inputs.items()}
    y = fft_conv(**leaves, resets=problem.resets, backend="cuda")
    gradients = torch.autograd.grad(y, list(leaves.values()), problem.dy)
    return dict(zip(("y", *leaves), (y, *gradients), strict=True))


def test_a_side_stream():
    problem, stream = random_problem(4, 8, 784), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        placed = problem.map(torch.Tensor.cuda)
        run(placed)
        torch.cuda._sleep(10**8)  # a launch on another stream would overtake the copies
        results = run(placed.map(lambda x: -x))
    stream.synchronize()
    assert_accurate(results, problem.map(lambda x: -x).exact())


@pytest.mark.parametrize("length", [300, 40_000])
def test_graph_capture_from_the_first_call(length):
    problem, graph = random_problem(3, 8, length), torch.cuda.CUDAGraph()
    static = problem.map(lambda x: torch.zeros_like(x, device="cuda"))
    with torch.cuda.graph(graph):
        results = run(static)
    for name, x in problem.inputs.items():
        static.inputs[name].copy_(x)
    static.dy.copy_(problem.dy)
    graph.replay()
    assert_accurate(results, problem.exact())


@pytest.mark.parametrize("taps", [4, 300])
def test_a_graph_follows_new_documents(taps):
    problem, graph = random_problem(2, 64, 300, taps), torch.cuda.CUDAGraph()
    resets = torch.zeros(2, 300, dtype=torch.bool, device="cuda")
    static = replace(problem.map(torch.Tensor.cuda), resets=resets)
    run(static)
    with torch.cuda.graph(graph):
        results = run(static)
    for cut in (5, 150, 290):
        packed = problem.packed([cut, 300 - cut], [300])
        resets.copy_(packed.resets)
        graph.replay()
        assert_accurate(results, packed.exact())


def test_reduce_overhead_follows_new_documents():
    def model(u, **others):
        return fft_conv(u * 2, **others) / 2  # work on both sides, for graphs to hold

    compiled, problem = torch.compile(model, mode="reduce-overhead"), random_problem(2, 8, 300)
    for cut in (5, 70, 150, 290, 33):  # a warm-up, the capture, and replays
        torch.compiler.cudagraph_mark_step_begin()
        problem.packed([cut, 300 - cut], [300]).check(GPU, function=compiled)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    with torch.cuda.device(0):
        random_problem(4, 8, 784).check(Backend("cuda", "cuda:1"))
