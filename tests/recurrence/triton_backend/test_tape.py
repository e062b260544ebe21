"""The GEMMs that turn a backward sweep's tape into weight gradients."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends.contract import Backward
from lswm_kernels.recurrence.backends.tape import Tape, _sums_in_fp32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("triton"))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("steps", [1, 1537], ids=["one piece", "padded pieces"])
def test_sums_are_in_fp32_even_under_autocast(device, dtype, steps):
    saved = torch.empty(1, steps, 8 * 2 * 5, dtype=dtype, device=device)
    call = Backward(saved, torch.empty(2, 6, 5, 5), torch.empty(2, 6, 5), None, None)
    tape = Tape(saved, heads=2, width=5)
    deltas = tape.planes[:6, :, :steps].normal_().double()
    tape.planes[6:, :, :steps].normal_()[4].random_(-9, 9)  # whose squares are exact
    operands = tape.planes[6:, :, :steps].double()[[0, 0, 1, 2, 3, 4]]
    if dtype == torch.float16:
        operands[5] *= operands[5].abs()
    with torch.autocast(device, torch.bfloat16):
        weight, bias = tape.gradients(call)
    assert weight.is_contiguous() and bias.is_contiguous()
    assert relative_error(weight, torch.einsum("mhni,mhnj->hmij", deltas, operands)) < 1e-5
    assert relative_error(bias, torch.einsum("mhni->hmi", deltas)) < 1e-5


@pytest.mark.parametrize(("library", "mixed"), [("Cublas", True), ("Ck", False)])
def test_bmm_is_asked_for_fp32_only_where_its_library_can(monkeypatch, library, mixed):
    preferred = getattr(torch._C._BlasBackend, library)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: preferred)
    assert _sums_in_fp32(SimpleNamespace(dtype=torch.bfloat16, is_cuda=True)) == mixed


def test_the_call_that_sums_16_bits_into_fp32(monkeypatch):
    """Only a GPU computes it, but the meta device checks its arguments."""
    monkeypatch.setattr("lswm_kernels.recurrence.backends.tape._sums_in_fp32", lambda _: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    saved = torch.empty(3, 2000, 8 * 5, dtype=torch.bfloat16, device="meta")
    call = Backward(saved, torch.empty(6, 5, 5), torch.empty(6, 5), None, None)
    weight, bias = Tape(saved, heads=1, width=8).gradients(call)
    assert (weight.shape, bias.shape, weight.dtype) == ((6, 5, 5), (6, 5), torch.float32)
