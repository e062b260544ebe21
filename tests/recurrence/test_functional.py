"""`lswm` as a PyTorch operator: its errors, and how it meets autograd, compilers and threads."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from lswm_kernels import lswm
from lswm_kernels._core import dispatch
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.runtime import cpu
from tests.recurrence.problems import Backend, assert_same_bits, assert_within, random_problem

CPU = Backend("cpu")
ZEROS = torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [[1.0]]}, TypeError, "x must be a tensor, got list"),
        ({"x": torch.zeros(3, 4)}, ValueError, r"x must have shape \[B, T, D\], got \[3, 4\]"),
        ({"x": torch.zeros(2, 1, 4, dtype=torch.int64)}, TypeError, "x must have dtype.*int64"),
        ({"weight": torch.zeros(6, 4, 5)}, ValueError, r"weight .* \[6, 4, 4\], got \[6, 4, 5\]"),
        ({"weight": torch.zeros(4, 4, 4)}, ValueError, r"weight .* \[6, 4, 4\]"),
        ({"weight": torch.zeros(3, 6, 1, 1)}, ValueError, "3 heads, which do not divide"),
        ({"weight": torch.zeros(2, 6, 4, 4)}, ValueError, r"weight .* \[2, 6, 2, 2\]"),
        ({"weight": torch.zeros(6, 4, 4).double()}, TypeError, "weight .*float32, got .*float64"),
        ({"weight": torch.zeros(6, 4, 4, device="meta")}, ValueError, "weight .* cpu, got meta"),
        ({"bias": torch.zeros(6, 1)}, ValueError, r"bias must have shape \[6, 4\]"),
        ({"bias": None}, TypeError, "bias must be a tensor, got NoneType"),
        ({"state": (ZEROS, ZEROS)}, ValueError, "five fields h, c, q, k, v, got 2"),
        ({"state": ZEROS}, TypeError, "state must be an LSWMState"),
        ({"state": [ZEROS[:1]] * 5}, ValueError, r"state.h must have shape \[2, 4\]"),
        ({"state": [ZEROS.double()] * 5}, TypeError, "state.h must have dtype"),
        ({"lengths": torch.tensor([1, -1])}, ValueError, "lengths must be between 0 .*got -1"),
        ({"lengths": [1, 4]}, ValueError, "lengths must be between 0 .*got 4"),
        ({"lengths": torch.ones(2)}, TypeError, "lengths must have dtype"),
        ({"lengths": [1]}, ValueError, r"lengths must have shape \[2\]"),
        ({"resets": torch.zeros(2, 7).bool()}, ValueError, "resets must have shape"),
        ({"backend": "fast"}, ValueError, "backend must be one of .*'fast'"),
        ({"backend": "triton"}, RuntimeError, 'cannot use backend="triton": .+'),
        ({"backend": "cuda"}, RuntimeError, 'cannot use backend="cuda": .+'),
        ({"parallel": "yes"}, ValueError, "parallel must be one of"),
        ({"recompute": 8}, ValueError, "recompute must be one of"),
        ({"grad_clip": 0}, ValueError, "grad_clip must be a positive"),
        ({"grad_clip": torch.nan}, ValueError, "grad_clip must be a positive"),
    ],
)
@pytest.mark.parametrize("steps", [1, 3])
def test_bad_input_names_its_cause(change, error, message, steps):
    p = random_problem(2, steps, 4)
    with pytest.raises(error, match=message):
        lswm(**{"x": p.x, "weight": p.weight, "bias": p.bias, "state": p.state} | change)


@pytest.mark.parametrize(("rows", "steps"), [(0, 3), (2, 0), (0, 0), (0, 1)])
@pytest.mark.parametrize("recompute", [False, True])
def test_empty_input(native, rows, steps, recompute):
    results = random_problem(rows, steps, 4).check(native, recompute=recompute)
    assert results["y"].shape == (rows, steps, 4) and not results["dweight"].any()


def test_without_the_library_it_warns_once_and_runs(monkeypatch):
    monkeypatch.setattr(cpu, "unavailable", lambda: "no compiler")
    dispatch._warn_once.cache_clear()
    problem = random_problem(2, 3, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        problem.check(Backend(None)), problem.check(Backend(None))
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]


def test_gradcheck():
    p = random_problem(2, 4, 3, heads=2, dtype=torch.float64)
    resets = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]]).bool()

    def run(x, weight, bias, *state):
        y, final = lswm(x, weight, bias, state, lengths=[4, 3], resets=resets, backend="cpu")
        return y, *final

    inputs = [tensor.clone().requires_grad_() for tensor in (p.x, p.weight, p.bias, *p.state)]
    assert torch.autograd.gradcheck(run, inputs)


def test_backward_twice_and_after_changing_the_outputs(native):
    p = random_problem(2, 3, 4).to(torch.float32, native.device)
    x = p.x.requires_grad_()
    y, state = lswm(x, p.weight, p.bias, backend=native.name)
    (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.mul_(2), state.detach().h.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * first) and first.any()


@pytest.mark.parametrize("wanted", ["x", "weight", "bias"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_gradient_penalty_is_an_error_and_never_dropped(wanted, recompute):
    p = random_problem(2, 3, 4)
    leaf = getattr(p, wanted).requires_grad_()
    loss = lswm(p.x, p.weight, p.bias, recompute=recompute)[0].sum()
    (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        torch.autograd.grad(loss + gradient.square().sum(), leaf)


@pytest.mark.parametrize("steps", [1, 3])
def test_forward_mode_is_an_error(steps):
    p = random_problem(2, steps, 4)
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        torch.func.jvp(lambda x: lswm(x, p.weight, p.bias, p.state)[0], (p.x,), (p.dy,))
    with pytest.raises(NotImplementedError, match='backend="reference"'), forward_ad.dual_level():
        lswm(forward_ad.make_dual(p.x, p.dy), p.weight, p.bias, p.state)


def test_gradients_per_sample():
    p = random_problem(3, 4, 5)

    def per_sample(backend):
        def loss(weight, x):
            return lswm(x[None], weight, p.bias, backend=backend)[0].square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(p.weight, p.x)

    assert relative_error(per_sample("cpu"), per_sample("reference")) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(native, reentrant):
    p = random_problem(2, 5, 4).to(torch.float32, native.device)

    def run(weight):
        return lswm(p.x, weight, p.bias, backend=native.name)[0]

    weights = [p.weight.clone().requires_grad_() for _ in range(2)]
    run(weights[0]).backward(p.dy)
    checkpoint(run, weights[1], use_reentrant=reentrant).backward(p.dy)
    assert torch.equal(weights[0].grad, weights[1].grad) and weights[0].grad.any()


@pytest.mark.parametrize(("compiler", "recompute"), [("inductor", False), ("aot_eager", True)])
def test_compiles_whole_at_several_lengths(native, compiler, recompute):
    torch.compiler.reset()
    compiled = torch.compile(lswm, fullgraph=True, backend=compiler)
    for steps in (5, 9, 130):
        problem = random_problem(3, steps, 8, heads=2, scale=1.0).but(
            lengths=torch.tensor([steps, 2, 0]), resets=torch.rand(3, steps) < 0.1, grad_clip=1.0
        )
        with torch.compiler.set_stance("fail_on_recompile" if steps == 130 else "default"):
            problem.check(native, function=compiled, recompute=recompute)
    with pytest.raises(ValueError, match="lengths must be between"):
        problem.but(lengths=problem.lengths + 1).solve(native, compiled, recompute=recompute)


def test_compiles_with_every_size_dynamic():
    torch.compiler.reset()
    compiled = torch.compile(lswm, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 5, 8), (3, 7, 9)]:
        random_problem(*shape).but(grad_clip=0.5).check(Backend(None), function=compiled)


@pytest.mark.parametrize("segments", [0, 1])
def test_opcheck_with_transposed_input(native, segments):
    p = random_problem(3, 4, 8, heads=2).to(torch.float32, native.device)
    state = torch.stack(p.state).transpose(0, 1)
    tensors = [t.requires_grad_() for t in (p.x.mT.contiguous().mT, p.weight.mT, p.bias, state)]
    options = (native.name, None, segments, None)
    torch.library.opcheck(torch.ops.lswm_kernels.lswm, (*tensors, None, *options))

    x, weight, bias, state = (tensor.detach() for tensor in tensors)
    kept = torch.ops.lswm_kernels.lswm(x, weight, bias, state, None, *options)[2]
    inputs = (kept, weight, state, state, x if segments else None, bias, None, x)
    torch.library.opcheck(
        torch.ops.lswm_kernels.lswm_backward,
        (*inputs, native.name, None, None, True, True, segments > 0),
    )


def test_a_traced_call_checks_its_shapes():
    p = random_problem(2, 3, 4)
    traced = torch.jit.trace(lambda x: lswm(x, p.weight, p.bias, p.state)[0], p.x)
    assert torch.equal(traced(p.dy), lswm(p.dy, p.weight, p.bias, p.state)[0])
    with pytest.raises(RuntimeError, match="x must have shape"):
        traced(torch.zeros(2, 3, 400))


def test_two_host_threads(native):
    problems = [random_problem(4, 200, 32, scale=1.0) for _ in range(2)]
    expected, together = [p.solve(native) for p in problems], threading.Barrier(2)

    def solve(problem):
        together.wait()
        return [problem.solve(native) for _ in range(5)]

    with ThreadPoolExecutor(2) as pool:
        for repeats, wanted in zip(pool.map(solve, problems), expected, strict=True):
            for results in repeats:
                assert_same_bits(results, wanted)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_meta_device(backend):
    p = random_problem(2, 3, 4).to(torch.bfloat16, "meta")
    y, state = lswm(p.x, p.weight, p.bias, backend=backend)
    assert (y.shape, y.dtype, y.is_meta) == ((2, 3, 4), torch.bfloat16, True)
    assert (state.c.shape, state.c.dtype) == ((2, 4), torch.float32)


@pytest.mark.parametrize("heads", [1, 2])
def test_single_steps_equal_the_whole(native, heads):
    p = random_problem(3, 6, 12, heads).to(torch.float32, native.device)
    expected, final = lswm(p.x, p.weight, p.bias, p.state, backend=native.name)
    state, outputs = p.state, []
    for x_t in p.x.split(1, 1):
        y, state = lswm(x_t, p.weight, p.bias, state, backend=native.name)
        outputs.append(y)
    assert relative_error(torch.cat(outputs, 1), expected) < 1e-5
    assert relative_error(torch.stack(state), torch.stack(final)) < 1e-5


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("triton", "cuda")]
)
class TestOnGpu:
    def test_a_side_stream(self, name):
        problem = random_problem(4, 300, 128, scale=1.0)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            problem.check(Backend(name, "cuda"))

    @pytest.mark.parametrize("parallel", [None, True])
    def test_graph_capture(self, name, parallel):
        p = random_problem(2, 600, 128, scale=1.0).to(torch.float32, "cuda")
        x, weight, lengths = p.x.clone(), p.weight.requires_grad_(), torch.full((2,), 600).cuda()

        def run():
            y, _ = lswm(x, weight, p.bias, lengths=lengths, backend=name, parallel=parallel)
            return {"y": y.detach(), "dweight": torch.autograd.grad(y, weight, p.dy)[0]}

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            captured = run()
        x.normal_(), lengths.sub_(50)
        graph.replay()
        assert_within(captured, run(), dict.fromkeys(captured, 1e-5))

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_device_that_is_not_current(self, name):
        random_problem(2, 9, 128).check(Backend(name, "cuda:1"))
