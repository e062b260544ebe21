"""Bad arguments, the choice of backend, and autocast."""

import re

import pytest
import torch

from lswm_kernels import fft_conv
from lswm_kernels.conv import backends
from lswm_kernels.runtime import cpu
from tests.conv.problems import ROWS, TAPS, Backend, assert_accurate, random_problem
from tests.harness.gpu import emulate

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("u", torch.ones(3, 8), ValueError, "u must have shape [B, H, L], got [3, 8]"),
        ("u", torch.ones(2, 3, 8).long(), TypeError, "got torch.int64"),
        ("u", [[[1.0]]], TypeError, "u must be a tensor, got list"),
        ("kernel", None, TypeError, "kernel must be a tensor, got NoneType"),
        ("kernel", torch.ones(2, 8), ValueError, "where G divides u's 3 channels, got [2, 8]"),
        ("kernel", torch.ones(0, 8), ValueError, "where G divides u's 3 channels, got [0, 8]"),
        ("kernel", torch.ones(3, 1, 8), ValueError, "kernel must have shape [G, K]"),
        ("kernel", torch.ones(3, 8).double(), TypeError, "kernel must have dtype torch.float32"),
        ("kernel", torch.ones(3, 8, device="meta"), ValueError, "kernel must be on the input's"),
        ("skip", torch.ones(1), ValueError, "skip must have shape [3], got [1]"),
        ("skip", 1.0, TypeError, "skip must be a tensor, got float"),
        ("pre_gate", torch.ones(2, 3, 1), ValueError, "pre_gate must have shape [2, 3, 8]"),
        ("post_gate", torch.ones(2, 3, 8).half(), TypeError, "post_gate must have dtype"),
        ("reverse_kernel", torch.ones(8), ValueError, "reverse_kernel must have shape [3, R]"),
        ("reverse_kernel", torch.ones(1, 8), ValueError, "must have shape [3, R], got [1, 8]"),
        ("bias", torch.ones(3, 1), ValueError, "bias must have shape [3], got [3, 1]"),
        ("bias", torch.ones(3).double(), TypeError, "bias must have dtype torch.float32"),
        ("bias", True, TypeError, "bias must be a tensor, got bool"),
        ("activation", "swish", ValueError, "activation must be one of [None, 'silu', 'gelu']"),
        ("activation", torch.nn.SiLU(), ValueError, "activation must be one of"),
        ("resets", torch.ones(2, 8), TypeError, "resets must have dtype torch.bool"),
        ("resets", torch.ones(8).bool(), ValueError, "resets must have shape [2, 8], got [8]"),
        ("circular", "yes", ValueError, "circular must be one of [False, True], got 'yes'"),
        ("backend", "triton", ValueError, "backend must be one of"),
        ("backend", "cuda", RuntimeError, "it needs an NVIDIA GPU, and the tensors are on cpu"),
    ],
)
def test_bad_arguments(name, value, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fft_conv(**random_problem(2, 3, 8).inputs | {name: value})


def test_documents_cannot_wrap_around():
    with pytest.raises(ValueError, match="resets cannot be combined with circular"):
        random_problem(1, 3, 8, circular=True).packed([3, 5]).solve(Backend(None))


def test_without_the_cpu_kernels_torch_runs_and_says_why(monkeypatch):
    monkeypatch.setattr(cpu, "unavailable", lambda: "no compiler built them")
    with pytest.warns(UserWarning, match='slower "torch" backend .*no compiler built them'):
        random_problem(2, 3, 8).check(Backend(None))


def test_the_default_backend_takes_any_call():
    assert backends.choose(None, CPU, torch.float32, 8) == "cpu"
    assert backends.choose(None, torch.device("mps"), torch.float32, 8) == "torch"
    with emulate():
        assert backends.choose(None, CPU, torch.bfloat16, 2**22) == "cuda"
        assert backends.choose(None, CPU, torch.bfloat16, 2**22 + 1) == "torch"
        assert backends.choose(None, CPU, torch.float64, 8) == "torch"


def test_cuda_states_its_limits_before_it_launches():
    with emulate() as emulator:
        with pytest.raises(RuntimeError, match="lengths up to 4,194,304, and L is 4,194,305"):
            fft_conv(torch.ones(1).expand(1, 1, 2**22 + 1), torch.ones(1, 1), backend="cuda")
        with pytest.raises(RuntimeError, match=r"u is torch\.float64"):
            fft_conv(torch.ones(1, 1, 4).double(), torch.ones(1, 1).double(), backend="cuda")
    assert emulator.launches == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_narrows_the_rows_and_not_the_taps(backend, dtype):
    problem = random_problem(3, 5, 192, reverse=9, dtype=dtype)
    mixed = problem.but(
        u=problem.inputs["u"].float(), post_gate=problem.inputs["post_gate"].float()
    )
    with torch.autocast(backend.device, dtype):
        results = mixed.solve(backend)
    assert results["y"].dtype == dtype
    assert {results[name].dtype for name in ("u", *TAPS)} == {torch.float32}
    assert_accurate(results | {name: results[name].to(dtype) for name in ROWS}, problem.exact())


def test_autocast_leaves_fp64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        random_problem(2, 3, 8, dtype=torch.float64).check(Backend(None))


@pytest.mark.parametrize("name", [None, "reference"])
def test_meta_device(name):
    inputs = random_problem(2, 3, 8, 5, 2).map(lambda x: x.to("meta").requires_grad_()).inputs
    y = fft_conv(**inputs, backend=name)
    y.sum().backward()
    assert y.is_meta and y.shape == (2, 3, 8)
    assert all(x.grad.shape == x.shape for x in inputs.values())
