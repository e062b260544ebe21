"""The step kernels in the PTX executor, and on a real GPU where there is one."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lswm_kernels import LSWM, H3Conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.decoder import cuda as conv_cuda
from lswm_kernels.conv.decoder.contract import ConvStep
from lswm_kernels.recurrence.decoder import cuda as lswm_cuda
from lswm_kernels.recurrence.decoder.contract import StackStep
from lswm_kernels.runtime import self_test
from tests.c_structs import assert_cuda_structs
from tests.decoders.serving import KINDS, OwnKernel, Server, cross_every_tile, trained
from tests.harness.cuda_compile import compile_for
from tests.harness.first_use import launched, miscompiled, new_machine  # noqa: F401
from tests.harness.gpu import emulate
from tests.harness.pretend import GPU, pretend_gpu
from tests.harness.targets import H100, NVIDIA

exhaustive = pytest.mark.exhaustive
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
DTYPES = [FP32, pytest.param(BF16, marks=exhaustive), pytest.param(FP16, marks=exhaustive)]
SMALL_GPU = replace(H100, multiprocessors=2)  # so that a block takes several slots or groups


def steps_on_emulated(server, limits=H100):
    """Only the steps take the CUDA kernels, so the state also passes to and from the CPU's."""

    def step(*arguments):
        with emulate(limits, seed=len(launches)) as gpu:
            y = server.decoder(*arguments)
        launches.append(launched(gpu))
        return y

    launches = []
    server.run_step = step
    return launches


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("slots", "width", "heads"), [(1, 270, 1), (11, 3, 2), (3, 133, 2)])
def test_lswm(slots, width, heads, dtype):
    server = Server(trained(LSWM(5, heads * width, 2, heads=heads)).to(dtype), slots)
    launches = steps_on_emulated(server, SMALL_GPU)
    server.prefill({0: 3})
    server.step()
    server.step([slot % 3 != 1 for slot in range(slots)])
    server.prefill(dict.fromkeys(range(slots), 2))
    server.check()
    assert launches == [["cuda:lswm_step"] * 2] * 2


@pytest.mark.emulated
@pytest.mark.parametrize("size", [1e-3, 1e19, 1e37])
def test_lswm_limits_any_input(size):
    layer, x = LSWM(8), size * torch.randn(2, 8)
    with emulate():
        y = layer.decoder(2)(x)
    assert relative_error(y, layer.double()(x[:, None].double())[0][:, 0]) < 1e-5


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("make", "span", "slots"),
    [
        (lambda: OwnKernel(130, 129, filters=5), 128, 6),
        (lambda: trained(H3Conv(4, 100)), 128, 35),
        (KINDS["longconv"], 128, 6),
        pytest.param(lambda: trained(H3Conv(4, 20, head_dim=2)), 32, 2, marks=exhaustive),
        pytest.param(lambda: OwnKernel(9, 4000), 4096, 16, marks=exhaustive),
        pytest.param(lambda: OwnKernel(3, 30_000), 32_768, 22, marks=exhaustive),
    ],
    ids=["own", "h3", "longconv", "one chunk", "on chip", "in pieces"],
)
def test_convolution(make, span, slots, dtype):
    server = Server(layer := make().to(dtype), slots)
    launches = steps_on_emulated(server, SMALL_GPU)
    cross_every_tile(server, span)
    each_step = ["cuda:conv_step", "cuda:conv_tiles"] * (1 + isinstance(layer, H3Conv))
    assert launches == [each_step] * 4


@pytest.mark.emulated
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_makes_no_host_wait(kind):
    layer, x = KINDS[kind](), torch.randn(3, 33, 10)
    expected = layer.decoder(3).prefill(x)[:, -1] * torch.tensor([[1], [0], [1]])
    decoder = layer.decoder(3)
    decoder.prefill(x[:, :31])
    with pretend_gpu() as pretence:
        decoder, x = decoder.to(GPU), x.to(GPU)
        pretence.waits.clear()
        decoder(x[:, 31])
        y = decoder(x[:, 32], [True, False, True])
        decoder.reset([1])
        assert not pretence.waits
    assert relative_error(y, expected) < 1e-5


@exhaustive
@pytest.mark.emulated
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_mixes_devices(kind):
    layer = KINDS[kind]()
    with pretend_gpu():
        Server(layer.to(GPU)).serve_at_random(1, longest=60)


def test_the_torch_form_makes_no_host_wait_on_a_side_stream():
    server = Server(OwnKernel(3, 100, backend="torch"), slots=6)

    def on_side_stream(*arguments):
        with pretend_gpu() as pretence, mock.patch("torch.cuda.default_stream"):
            decoder, arguments = (
                copy.deepcopy(server.decoder).to(GPU),
                [x.to(GPU) for x in arguments],
            )
            pretence.waits.clear()
            y = decoder(*arguments)
            assert not pretence.waits
            server.decoder = decoder.cpu()
            return y.cpu()

    server.run_step = on_side_stream
    cross_every_tile(server, 128)


@pytest.mark.emulated
@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("own", "conv_tiles"), pytest.param("lswm", "lswm_step", marks=exhaustive)],
)
def test_a_miscompiled_kernel_gives_way(kind, kernel):
    server = Server(KINDS[kind]())
    with (
        emulate(edit=miscompiled(f"cuda:{kernel}")) as gpu,
        pytest.warns(UserWarning, match="slower steps.*failed its self-test"),
    ):
        server.decoder.backend = "cuda"
        with pytest.raises(RuntimeError, match='cannot use backend="cuda"'):
            server.step()
        server.decoder.backend = None
        server.step(count=2)
    assert f"cuda:{kernel}" not in launched(gpu)
    server.check()


@exhaustive
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_sound_kernels_pass_their_trials(dtype):
    cpu = torch.device("cpu")
    trials = [lswm_cuda._trial(dtype, rows, cpu) for rows in (1, 8)]
    trials += [conv_cuda._trial(dtype, span, cpu) for span in (32, 128, 16_384)]
    for trial in trials:
        with emulate():
            halved = {name: limit / 2 for name, limit in trial.limits.items()}
            assert self_test.find_fault(trial._replace(limits=halved)) == ""


@pytest.mark.compile
@pytest.mark.parametrize(
    "target", [x if x is H100 else pytest.param(x, marks=exhaustive) for x in NVIDIA]
)
@pytest.mark.parametrize(
    ("dtype", "span"),
    [(BF16, 32), *(pytest.param(*x, marks=exhaustive) for x in [(FP32, 4096), (FP16, 8192)])],
)
def test_kernels_do_not_spill(target, dtype, span):
    for kernel in (*conv_cuda.kernels(dtype, span), *(lswm_cuda.kernel(dtype, n) for n in (1, 8))):
        compiled = compile_for(kernel, target)
        assert (compiled.stack, compiled.registers <= 128) == (0, True), kernel


@pytest.mark.compile
def test_the_structs_match():
    structs = {"lswm::decoder::StackStep": StackStep, "lswm::decoder::ConvStep": ConvStep}
    assert_cuda_structs(conv_cuda.kernels(FP32, 32)[0], structs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_in_a_cuda_graph(kind, dtype):
    server = Server(KINDS[kind]().to("cuda", dtype), slots=70)
    server.serve_at_random(2)
    x, active = server.like.new_zeros(70, 10), torch.zeros(70, dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        server.decoder(x, active)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = server.decoder(x, active)

    def replay(x_t, mask=None):
        x.copy_(x_t)
        active.fill_(True) if mask is None else active.copy_(mask)
        graph.replay()
        return y.clone()

    server.run_step = replay
    server.serve_at_random(3, seed=1)


@pytest.mark.gpu("cuda")
def test_on_a_gpu_with_more_blocks_than_fit():
    Server(trained(LSWM(1024, num_layers=2)).cuda(), slots=100).serve_at_random(1, longest=4)
    cross_every_tile(Server(OwnKernel(300, 16_000).cuda(), slots=20), 16_384)
