"""float16 on an MI200, whose matrix units read denormals as zero."""

import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from lswm_kernels import lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends.triton.kernels import tiles
from lswm_kernels.recurrence.backends.triton.kernels.forward import lswm_forward
from tests.harness.gpu import emulate
from tests.harness.targets import KIB, MI300X
from tests.harness.triton_compiler import compile_for
from tests.recurrence.problems import random_problem

MI200 = replace(MI300X, arch="gfx90a", multiprocessors=104)
SMALLEST_NORMAL = "0f38800000"  # of float16, as PTX writes a float


def flushing(ptx):
    """Every value that is rounded to float16 becomes zero if it would be a denormal."""

    def flushed(match):
        opcode, result, *values = re.split(r"[\s,]+", match[1])
        names = ["first", "second"][: len(values)]
        steps = [
            f"abs.f32 {name}, {value}; setp.lt.f32 tiny, {name}, {SMALLEST_NORMAL};"
            f"selp.f32 {name}, 0f00000000, {value}, tiny;"
            for name, value in zip(names, values, strict=True)
        ]
        declared = ".reg .f32 first, second; .reg .pred tiny;"
        return f"{{ {declared} {' '.join(steps)} {opcode} {result}, {', '.join(names)}; }}"

    return re.sub(r"(cvt\.rn\.f16(?:x2)?\.f32[^;]*);", flushed, ptx)


def error_with_small_and_huge_cells(limits, width):
    """The worst row's. In the second row, one feature of c is beyond float16's range."""
    p = random_problem(2, 3, width, dtype=torch.float16)
    p.bias[1] -= 30  # the input gate is nearly shut, so c stays small
    p.weight[5] *= 8
    p.state[1].mul_(0.04)
    p.state[1][1, 0], p.weight[5, :, 0] = 1e5, p.weight[5, :, 0].sign() * 1e-4
    exact = p.to(torch.float64)
    expected, _ = lswm(exact.x, exact.weight, exact.bias, exact.state, backend="reference")
    with emulate(limits, edit=flushing):
        y, _ = lswm(p.x, p.weight, p.bias, p.state, backend="triton")
    return max(map(relative_error, y, expected))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("limits", "width"),
    [(MI200, 16), (replace(MI200, multiprocessors=2, shared_memory=10 * KIB), 64)],
    ids=["alone", "split"],
)
def test_small_cells_reach_the_output_gate(limits, width, monkeypatch, tmp_path):
    assert error_with_small_and_huge_cells(limits, width) > 1e-2  # the other GPUs' kernel
    # The executor runs code for NVIDIA, so the MI200's branch is forced, outside Triton's caches.
    monkeypatch.setattr(tiles.flushes_denormals, "fn", lambda dtype: True)
    monkeypatch.setattr(lswm_forward, "device_caches", defaultdict(lswm_forward.create_binder))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert error_with_small_and_huge_cells(limits, width) < 1e-3


@pytest.mark.compile
@pytest.mark.parametrize("width", [64, pytest.param(1024, marks=pytest.mark.exhaustive)])
def test_only_float16_on_an_mi200_pays_for_a_seventh_product(width):
    def products(limits, dtype):
        p = random_problem(2, 2, width, dtype=dtype)
        with compile_for(limits) as launches:
            lswm(p.x, p.weight, p.bias, backend="triton")
        assert launches[-1].kernel.metadata.shared <= limits.shared_memory
        return launches[-1].kernel.asm["ttir"].count("tt.dot")

    assert products(MI200, torch.float16) == 7
    assert products(MI200, torch.bfloat16) == products(MI300X, torch.float16) == 6
