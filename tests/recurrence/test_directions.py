"""The kernels' own reversal and input limit, against the copies around the reference."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.utils._python_dispatch import TorchDispatchMode

from lswm_kernels import LSWM
from lswm_kernels._core.tensors import relative_error
from tests.harness.first_use import launched, miscompiled, new_machine  # noqa: F401
from tests.harness.gpu import emulate
from tests.harness.targets import A100, H100

exhaustive = pytest.mark.exhaustive


def results(layer, x, dy, autocast=None, **masks):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y, state = layer(x, **masks)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y))
    return [tensor.cpu() for tensor in (y, state.c, *gradients)]


def check(layer, rows, steps, limit, autocast=None, scale=1.0, padded=True, resets=None):
    """Padding holds NaN, in x and in dy."""
    like = next(layer.parameters())
    x = (scale * torch.randn(rows, steps, layer.input_size)).to(like.dtype)
    dy = torch.randn(rows, steps, 2 * layer.hidden_size).to(autocast or like.dtype)
    lengths = (steps - 2 * torch.arange(rows)) % (steps + 1) if padded else None
    if padded:
        padding = torch.arange(steps) >= lengths[:, None]
        x[padding] = dy[padding] = torch.nan
    exact = copy.deepcopy(layer).to("cpu", torch.float64)
    exact.backend = "reference"
    expected = results(exact, x.double(), dy, lengths=lengths, resets=resets)
    resets = None if resets is None else resets.to(like.device)
    found = results(layer, x.to(like.device), dy, autocast, lengths=lengths, resets=resets)
    assert max(map(relative_error, found, expected)) < limit


def both_ways(backend, *sizes, **options):
    return LSWM(*sizes, bidirectional=True, backend=backend.name, device=backend.device, **options)


@pytest.mark.parametrize("input_size", [12, 5], ids=["one x for both", "projected"])
def test_every_backend_reverses_each_row_from_its_length(backend, input_size):
    check(both_ways(backend, input_size, 12, heads=2), 4, 6, 1e-5)


def test_with_resets_each_direction_has_its_own_sweep(backend):
    check(both_ways(backend, 8), 4, 6, 1e-5, resets=torch.rand(4, 6) < 0.3)


@pytest.mark.parametrize("scale", [1e-20, 1e30])
def test_inputs_far_from_the_limit(backend, scale):
    check(both_ways(backend, 8), 3, 2, 1e-5, scale=scale)


def test_without_a_limit_or_a_gain(backend):
    check(both_ways(backend, 7, init="published", input_limit=None), 4, 3, 1e-5)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("limits", "width", "rows", "dtype", "autocast", "padded"),
    [
        (H100, 23, 4, float32, bfloat16, True),
        pytest.param(H100, 128, 3, bfloat16, None, False, marks=exhaustive),
        pytest.param(H100, 128, 3, float32, float16, True, marks=exhaustive),
        pytest.param(
            replace(H100, multiprocessors=2), 128, 4, float16, None, True, marks=exhaustive
        ),
        pytest.param(
            replace(H100, multiprocessors=8), 256, 7, bfloat16, None, True, marks=exhaustive
        ),
        pytest.param(
            replace(A100, multiprocessors=8), 255, 5, bfloat16, None, True, marks=exhaustive
        ),
        pytest.param(
            replace(A100, multiprocessors=8), 256, 19, bfloat16, None, True, marks=exhaustive
        ),
    ],
    ids=["autocast", "full rows", "fp16", "full block", "eight seats", "grid", "turns"],
)
def test_cuda_in_16_bits(limits, width, rows, dtype, autocast, padded):
    layer = LSWM(width, bidirectional=True, backend="cuda", dtype=dtype)
    with emulate(limits):
        check(layer, rows, 5, 2 * torch.finfo(autocast or dtype).eps, autocast, padded=padded)


@pytest.mark.emulated
@exhaustive
@pytest.mark.parametrize("kernel", ["lswm_forward", "lswm_backward", "lswm_inputs", "nothing"])
def test_triton_takes_over_a_sweep_that_fails_its_self_test(new_machine, recwarn, kernel):  # noqa: F811
    with emulate(edit=miscompiled(f"cuda:{kernel}")) as gpu:
        check(LSWM(8, bidirectional=True), 4, 6, 1e-5)
    assert f"cuda:{kernel}" not in launched(gpu)
    assert any(name.startswith("triton") for name in launched(gpu)) == (kernel != "nothing")


def test_a_hook_that_replaces_one_direction_is_obeyed():
    layer, x = LSWM(4, bidirectional=True), torch.randn(2, 5, 4)
    y, _ = layer(x, lengths=[5, 3])
    layer.cells[1].register_forward_hook(lambda _, __, output: (2 * output[0], output[1]))
    assert torch.equal(layer(x, lengths=[5, 3])[0], y * torch.tensor([1.0] * 4 + [2.0] * 4))


def test_a_program_exported_without_gradients_trains():
    layer, x = LSWM(4, bidirectional=True), torch.randn(2, 5, 4, requires_grad=True)
    lengths = torch.tensor([5, 3])
    with torch.no_grad():
        program = torch.export.export(layer, (x,), {"lengths": lengths}).module()
    found, expected = (
        torch.autograd.grad(each(x, lengths=lengths)[0].square().sum(), x)[0]
        for each in (program, layer)
    )
    assert relative_error(found, expected) < 1e-6


class Passes(TorchDispatchMode):
    """Notes each of torch's operations that computes a tensor of at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        computes = not operation.is_view and "empty" not in operation.__name__
        if computes and torch.is_tensor(result) and result.numel() >= self.size:
            self.names.append(operation.__name__)
        return result


def test_a_training_step_makes_one_pass_around_the_op():
    """It adds up the two directions' gradients of x."""
    layer, x, dy = LSWM(4, bidirectional=True), torch.randn(2, 90, 4), torch.randn(2, 90, 8)
    with Passes(x.numel()) as passes:
        results(layer, x, dy, lengths=[90, 3])
    assert passes.names == ["add.Tensor"]


@pytest.mark.emulated
def test_cuda_makes_two_more_beside_its_sweeps():
    layer = LSWM(8, bidirectional=True, backend="cuda")
    x, dy = torch.randn(2, 90, 8), torch.randn(2, 90, 16, dtype=bfloat16)
    with emulate() as gpu, torch.profiler.profile(record_shapes=True) as profile:
        results(layer, x, dy, bfloat16, lengths=[90, 3])
    names = ["inputs", "pack", "forward", "pack", "backward", "inputs", "gradients"]
    assert launched(gpu) == [f"cuda:lswm_{name}" for name in names]
    sequences = [
        event.name
        for event in profile.events()
        if event.name in {"aten::copy_", "aten::mul", "aten::gather", "aten::cat", "aten::fill_"}
        and any(shape[:2] == [2, 90] and len(shape) > 2 for shape in event.input_shapes)
    ]
    assert sequences == []
