"""The custom ops under autograd, `torch.func`, `torch.compile` and `torch.export`."""

import io

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import is_cudagraph_unsafe_fx_node

from lswm_kernels import fft_conv
from lswm_kernels.conv.backends.contract import Gradients
from lswm_kernels.runtime import devices
from tests.conv.problems import ROWS, TAPS, assert_accurate, assert_same_bits, random_problem


def on_device(problem, backend):
    return problem.map(lambda x: x.to(backend.device))


@pytest.mark.parametrize(
    ("wanted", "activation", "unread"),
    [
        (ROWS + TAPS, None, ()),
        (("u",), None, ("u", "bias")),
        (("pre_gate",), None, ("pre_gate", "bias")),
        (("post_gate",), None, ("post_gate",)),
        (("kernel", "skip"), None, (*TAPS, "bias")),
        (("bias",), None, ("u", "pre_gate", *TAPS, "bias")),
        (("bias",), "silu", ()),
        (("post_gate",), "gelu", ("post_gate",)),
        ((), "silu", (*ROWS, *TAPS, "bias")),
    ],
)
def test_saves_only_the_inputs_that_it_needs(native, wanted, activation, unread):
    problem = random_problem(2, 3, 8, reverse=2, dtype=torch.bfloat16).activated(activation)
    inputs = on_device(problem, native).inputs
    names, saved = {x.data_ptr(): name for name, x in inputs.items()}, []
    for name in wanted:
        inputs[name].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        fft_conv(**inputs, activation=activation, backend=native.name)
    assert sorted(names[address] for address in saved) == sorted(set(inputs) - set(unread))


def test_backward_twice(native):
    problem = on_device(random_problem(2, 3, 40, reverse=9), native)
    leaves = [x.requires_grad_() for x in problem.inputs.values()]
    y = problem.as_function(native)(*leaves)
    first, second = (torch.autograd.grad(y, leaves, problem.dy, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))


def test_derivatives_that_it_lacks_name_the_reference(native):
    problem = on_device(random_problem(2, 3, 8), native).without("skip", "pre_gate", "post_gate")
    function, (u, kernel) = problem.as_function(native), problem.inputs.values()
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        torch.func.jvp(function, (u, kernel), (u, kernel))
    y = function(u.requires_grad_(), kernel.requires_grad_())
    (du,) = torch.autograd.grad(y.sum(), u, create_graph=True)
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        (y.sum() + du.square().sum()).backward()


def test_gradients_of_each_sample_by_vmap(native):
    problem = random_problem(3, 4, 40).without("skip", "pre_gate", "post_gate")
    placed = on_device(problem, native)

    def loss(kernel, u, dy):
        return (fft_conv(u[None], kernel, backend=native.name) * dy).sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0, 0))
    gradients = each(placed.inputs["kernel"], placed.inputs["u"], placed.dy)
    assert_accurate({"kernel": gradients.sum(0)}, problem.exact())


@pytest.mark.parametrize(("taps", "circular"), [(5, False), (20, False), (20, True)])
def test_opcheck_with_transposed_inputs(native, taps, circular):
    problem = on_device(random_problem(2, 3, 8, taps, taps, torch.bfloat16), native)
    problem = problem.activated("silu")
    problem = problem.map(lambda x: x.mT.contiguous().mT if x.ndim > 1 else x)
    operands = [problem.inputs[name] for name in Gradients._fields[:6]]
    wanted = [True, True, True, False, True, True, True]
    options = circular, native.name, None, not circular
    bias = problem.inputs["bias"]
    channel_last = [True, False, False]
    torch.library.opcheck(
        torch.ops.lswm_kernels.fft_conv_backward.default,
        (*operands, problem.dy, wanted, *options, channel_last, bias, "silu"),
    )
    leaves = [x.requires_grad_() for x in operands]
    torch.library.opcheck(
        torch.ops.lswm_kernels.fft_conv.default, (*leaves, *options, bias.requires_grad_(), "silu")
    )


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("wanted", [None, ["u"], ["kernel"]], ids=str)
def test_compiles_whole_and_once_for_all_lengths(native, wanted, compiler):
    torch.compiler.reset()
    compiled = torch.compile(fft_conv, backend=compiler, fullgraph=True, dynamic=True)
    for index, length in enumerate((40, 17, 300)):
        problem = random_problem(2, 6, length, taps=30, reverse=9)
        if wanted is None:
            problem = (
                problem.activated("gelu").shared(3).packed([5, length - 5], [length - 2, 1, 1])
            )
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = problem.solve(native, wanted, function=compiled)
        assert_same_bits(results, problem.solve(native, wanted))


@pytest.mark.parametrize("packed", [False, True])
def test_only_calls_with_resets_are_kept_out_of_cuda_graphs(native, packed):
    kept_out = []

    def inspect(graph, inputs):
        kept_out.extend(str(x.target) for x in graph.graph.nodes if is_cudagraph_unsafe_fx_node(x))
        return make_boxed_func(graph)

    torch.compiler.reset()
    problem = random_problem(2, 3, 40)
    problem = problem.packed([5, 35], [40]) if packed else problem
    compiled = torch.compile(fft_conv, backend=aot_autograd(fw_compiler=inspect), fullgraph=True)
    problem.check(native, function=compiled)
    names = [f"lswm_kernels.fft_conv_packed{each}.default" for each in ("", "_backward")]
    assert kept_out == (names if packed else [])


def test_capturing_a_call_with_resets_is_refused(native, monkeypatch):
    problem = on_device(random_problem(2, 3, 40).packed([5, 35], [40]), native)
    u, kernel = problem.inputs["u"].requires_grad_(), problem.inputs["kernel"]
    y = fft_conv(u, kernel, resets=problem.resets)
    stored_call = (u, kernel, None, None, None, None, False, None, problem.resets)
    monkeypatch.setattr(devices, "is_capturing", lambda device: True)
    for call in (
        lambda: fft_conv(u, kernel, resets=problem.resets),
        lambda: fft_conv(u, kernel, resets=problem.resets, backend="reference"),
        lambda: torch.ops.lswm_kernels.fft_conv.default(*stored_call),
        lambda: y.backward(problem.dy),
    ):
        with pytest.raises(RuntimeError, match="CUDA graph: the host reads `resets`"):
            call()
    random_problem(2, 3, 40).check(native)


class Convolution(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = torch.nn.Parameter(kernel)

    def forward(self, u):
        return fft_conv(u, self.kernel)


def test_an_exported_model_loads_and_trains_at_another_length(native):
    problem = random_problem(2, 3, 40, taps=30).without("skip", "pre_gate", "post_gate")
    placed, file = on_device(problem, native), io.BytesIO()
    u, kernel = placed.inputs.values()
    shapes = {"u": {2: torch.export.Dim("length")}}
    example = (u[..., :8].contiguous(),)
    torch.export.save(
        torch.export.export(Convolution(kernel), example, dynamic_shapes=shapes), file
    )
    file.seek(0)
    model = torch.export.load(file).module()
    y = model(u)
    y.backward(placed.dy)
    assert_accurate({"y": y, "kernel": model.kernel.grad}, problem.exact())
