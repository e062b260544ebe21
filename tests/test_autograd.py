"""Both operators under the compiler and `torch.func`, and with tensors that are not plain."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lswm_kernels
from lswm_kernels import LSWM, LongConv, fft_conv
from lswm_kernels._torch_compat import needs_dispatcher
from lswm_kernels.accuracy import relative_error


@pytest.fixture(params=["lswm", "conv"])
def model(request):
    torch.compiler.reset()
    layer = LSWM(4) if request.param == "lswm" else LongConv(4, 3)
    return (lambda x: layer(x)[0]) if request.param == "lswm" else layer


def test_compiling_grad(model):
    x, gradient = torch.randn(2, 3, 4), torch.func.grad(lambda x: model(x).square().sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)(x)
    assert relative_error(compiled, gradient(x)) < 1e-6
    with pytest.raises(NotImplementedError, match="no second derivative"):
        compiled.square().sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch gives zeros, even for torch.sin")
def test_compiling_the_function_that_vjp_returns(model):
    x, dy = torch.randn(2, 2, 3, 4)
    _, pull_back = torch.func.vjp(model, x)
    (compiled,) = torch.compile(pull_back, backend="aot_eager")(dy)
    assert relative_error(compiled, pull_back(dy)[0]) < 1e-6
    with pytest.raises(NotImplementedError, match="no second derivative"):
        compiled.square().sum().backward()


def test_a_gradient_that_is_a_lazy_zero(model):
    x = torch.randn(2, 3, 4, requires_grad=True)
    model(x).sgn().sum().backward()
    assert not x.grad.any()


def test_a_batch_of_output_gradients(model):
    x, dys = torch.randn(2, 3, 4, requires_grad=True), torch.randn(3, 2, 3, 4)
    (together,) = torch.autograd.grad(model(x), x, dys, is_grads_batched=True)
    apart = [torch.autograd.grad(model(x), x, dy)[0] for dy in dys]
    assert relative_error(together, torch.stack(apart)) < 1e-6


def test_an_input_that_is_lazily_negated():
    u, kernel = torch.randn(2, 3, 4, dtype=torch.complex64).conj().imag, torch.randn(3, 4)
    assert torch.equal(fft_conv(u, kernel), fft_conv(u.resolve_neg(), kernel))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ordinary_calls_skip_the_dispatcher(device):
    with torch.inference_mode():
        inferred = torch.ones(1, device=device)
    assert not needs_dispatcher([inferred, torch.nn.Linear(1, 1, device=device).weight, None, 3])


@pytest.mark.exhaustive
def test_the_compilers_disk_cache_follows_a_changed_backward(tmp_path):
    package = shutil.copytree(Path(lswm_kernels.__file__).parent, tmp_path / "lswm_kernels")
    script = (
        "import torch; from lswm_kernels import fft_conv\n"
        "u = torch.ones(1, 1, 1, requires_grad=True)\n"
        "torch.compile(fft_conv, fullgraph=True)(u, torch.ones(1, 1)).sum().backward()\n"
        "print(round(u.grad.item()))"
    )
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def gradient():
        command = [sys.executable, "-c", script]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert gradient() == 1
    with open(package / "autograd.py", "a") as source:
        source.write(
            "\nreleased = differentiable\n"
            "def differentiable(name, op, setup, backward):\n"
            "    return released(name, op, setup, lambda ctx, dy, *_: backward(ctx, 2 * dy))\n"
        )
    assert gradient() == 2
