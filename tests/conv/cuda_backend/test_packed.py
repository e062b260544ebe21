"""Documents that the device sorts. tests/conv/test_documents.py holds what all backends share."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lswm_kernels import fft_conv
from lswm_kernels.conv.backends import documents
from lswm_kernels.conv.backends.contract import Call
from lswm_kernels.conv.backends.cuda import packed
from lswm_kernels.conv.backends.cuda.plan import ESTIMATED
from lswm_kernels.runtime import devices
from tests.conv.cuda_backend.dry_run import launches
from tests.conv.cuda_backend.test_transforms import check_emulated, exhaustive, leaning
from tests.conv.problems import Backend, embedded, random_problem
from tests.harness.gpu import emulate
from tests.harness.pretend import GPU, pretend_gpu
from tests.harness.targets import A100, H100, NVIDIA


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("samples", "length", "chance"),
    [(1, 1, 0), (3, 65, 1), (5, 300, 0.02), (2, 16384, 0), (7, 9001, 0.001), (700, 13, 0.1)],
)
def test_cuda_sorts_documents_as_the_host_does(samples, length, chance):
    resets = torch.rand(samples, length + 1)[:, 1:] < chance
    call = Call(torch.empty(samples, 1, length), torch.empty(1, 1), resets=resets)
    with emulate(count_bank_conflicts=True) as gpu:
        plan, table, census = packed._sort(call, ESTIMATED, backward=False)
    found = {
        64 << index: (table[bucket.first_document :][:count, :3].tolist(), longest)
        for index, (bucket, (count, longest)) in enumerate(
            zip(plan.buckets.at, census.tolist(), strict=False)
        )
        if count
    }
    expected = {size: rows.tolist() for (size, rows), _ in documents.buckets(call)}
    longest = {size: max(end - begin for _, begin, end in rows) for size, rows in expected.items()}
    assert found == {size: (rows, longest[size]) for size, rows in expected.items()}
    assert gpu.bank_conflicts == {}


@pytest.mark.emulated
def test_cuda_launches_do_not_depend_on_the_documents():
    problem = random_problem(1, 3, 256, reverse=256)
    first, second = (check_emulated(problem.packed(row)) for row in ([256], [1, 70, 55, 130]))
    assert first == second and len(first) == 4 + 5


@pytest.mark.exhaustive
@pytest.mark.emulated
def test_cuda_takes_channels_in_groups(monkeypatch):
    monkeypatch.setattr(packed, "SCRATCH_PER_MULTIPROCESSOR", 2**16)
    problem = random_problem(1, 21, 129, reverse=129).activated("silu").shared(3)
    launched = check_emulated(problem.packed([64, 65]))
    assert sum(kernel is packed.GATHER for kernel in launched) > 1


def test_resets_with_any_strides(cuda):
    problem = random_problem(2, 3, 40).packed([5, 35], [39, 1])
    replace(problem, resets=embedded(problem.resets, 1)).check(cuda)


@pytest.mark.exhaustive
def test_many_documents_sum_accurately(cuda, monkeypatch):
    """Equal documents make rounding errors pile up, where random ones would let them cancel."""
    monkeypatch.setattr(packed, "MOST_PARTS", 1)
    problem = random_problem(1, 8, 8).map(lambda x: x.expand(1000, -1, -1) if x.ndim == 3 else x)
    problem.packed(*[[8]] * 1000).check(cuda, wanted=["kernel"])


@pytest.mark.emulated
@pytest.mark.parametrize("limits", [exhaustive(H100), exhaustive(A100)], ids=["sm_90", "sm_80"])
def test_cuda_documents_of_every_size(limits):
    halving = [2**log - 1 for log in range(13, 0, -1)]
    problem = leaning(random_problem(2, 1, 2**14, reverse=2**14)).activated("gelu")
    check_emulated(problem.packed([2**14], [*halving, 15]), limits)


@pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm_{limits.arch}")
@pytest.mark.parametrize("shape", [(64, 768, 2**14), (4096, 1, 2**14), (2, 2**16, 100)], ids=str)
def test_scratch_stays_within_bounds(limits, shape):
    for kernel, blocks, (operands, *_) in launches(limits, shape, packed=True):
        assert 0 < blocks < 2**31 and kernel.shared_memory <= limits.shared_memory
        if isinstance(operands, tuple):
            scratch = sum(x.nbytes for x in operands if isinstance(x, torch.Tensor))
            assert scratch <= 2**21 * limits.multiprocessors * 1.01


@pytest.mark.emulated
def test_cuda_can_capture_resets_that_are_on_the_gpu(monkeypatch):
    problem = random_problem(2, 3, 40).packed([5, 35], [40])
    with pretend_gpu() as pretence:
        inputs = {name: x.to(GPU).requires_grad_() for name, x in problem.inputs.items()}
        resets, dy = problem.resets.to(GPU), problem.dy.to(GPU)
        pretence.waits.clear()
        monkeypatch.setattr(devices, "is_capturing", lambda device: True)
        fft_conv(**inputs, resets=resets).backward(dy)
        assert not pretence.waits
        for given, backend in [(problem.resets, None), (resets, "torch")]:
            with pytest.raises(RuntimeError, match="CUDA graph: the host reads `resets`"):
                fft_conv(**inputs, resets=given, backend=backend)


@pytest.mark.parametrize(
    ("length", "taps", "op"),
    [(2**14, 2**14, "fft_conv"), (2**20, 16, "fft_conv"), (2**14 + 1, 17, "fft_conv_packed")],
)
def test_a_compiled_call_stays_in_the_graph_where_the_device_reads_resets(length, taps, op):
    targets = []

    def inspect(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        u, kernel = torch.empty(1, 2, length, device=GPU), torch.empty(2, taps, device=GPU)
        resets = torch.empty(1, length, dtype=torch.bool, device=GPU)
    with emulate():
        torch.compile(fft_conv, backend=inspect, fullgraph=True)(u, kernel, resets=resets)
    assert [x for x in targets if "lswm" in x] == [f"lswm_kernels.{op}.default"]


def test_layers_share_the_hosts_sort_until_the_documents_change():
    problem = random_problem(2, 3, 40).packed([5, 35], [40])
    documents._sorted_once.cache_clear()
    for _ in range(3):
        problem.check(Backend("torch"))
    problem.resets.numpy()[1, 7] = True  # which no count of writes would show
    problem.check(Backend("torch"))
    assert documents._sorted_once.cache_info().misses == 2
