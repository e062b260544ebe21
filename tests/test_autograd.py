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
from lswm_kernels._core.tensors import relative_error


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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_profile_names_both_operators(mode):
    lswm, conv, x = LSWM(4), LongConv(4, 3), torch.randn(2, 3, 4)
    with torch.profiler.profile() as profile, mode():
        y = conv(lswm(x)[0])
        if y.requires_grad:
            y.sum().backward()
    names = {event.name.removeprefix("lswm_kernels::") for event in profile.events()}
    assert {"lswm", "fft_conv"} <= names
    assert ({"lswm_backward", "fft_conv_backward"} <= names) == y.requires_grad


def test_an_eager_call_imports_no_compiler():
    script = (
        "import sys, torch; from lswm_kernels import LSWM, H3Conv\n"
        "H3Conv(4, 3)(LSWM(4)(torch.ones(1, 3, 4), lengths=[2])[0]).sum().backward()\n"
        "print([m for m in ('torch._dynamo', 'torch.distributed.tensor') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_frame_that_dynamo_skips_leaves_the_kernels_alone():
    graphs, u, kernel = [], torch.randn(2, 3, 4), torch.randn(3, 4)

    @torch.compiler.disable(recursive=False)
    def skipped():
        return torch.ops.lswm_kernels.fft_conv(u, kernel, None, None, None, None, False, "torch")

    compiled = torch.compile(lambda: skipped(), backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(compiled(), skipped()) and not graphs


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
    with open(package / "_core" / "ops.py", "a") as source:
        source.write(
            "\nreleased = differentiable\n"
            "def differentiable(name, run, fake, setup, backward, *tags):\n"
            "    doubled = lambda ctx, dy, *_: backward(ctx, 2 * dy)\n"
            "    return released(name, run, fake, setup, doubled, *tags)\n"
        )
    assert gradient() == 2
