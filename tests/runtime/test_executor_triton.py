"""The executor's tensor cores agree with Triton's compiler, an independent source of layouts."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from tests.harness.gpu import emulate  # noqa: E402
from tests.harness.targets import A100, H100  # noqa: E402


@triton.jit
def product(a, b, result, N: tl.constexpr, K: tl.constexpr, STRIDES: tl.constexpr):
    m, n, k = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left = tl.load(a + m * STRIDES[0] + k[None, :] * STRIDES[1])
    right = tl.load(b + k[:, None] * STRIDES[2] + n * STRIDES[3])
    tl.store(result + m * N + n, tl.dot(left, right))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("limits", "dtype", "columns", "depth", "transposed", "instruction"),
    [
        (H100, torch.bfloat16, 64, 64, False, "wgmma.mma_async"),  # swizzles of 128 bytes
        (H100, torch.float16, 32, 32, True, "wgmma.mma_async"),  # 128 and 64
        (H100, torch.float32, 16, 16, False, "wgmma.mma_async"),
        (A100, torch.float16, 16, 32, True, "mma.sync"),
    ],
    ids=lambda value: str(getattr(value, "arch", value)),
)
def test_dot_is_the_matrix_product(limits, dtype, columns, depth, transposed, instruction):
    a, b = (torch.randint(-99, 99, shape).to(dtype) for shape in ((64, depth), (depth, columns)))
    if transposed:
        a, b = (matrix.T.contiguous().T for matrix in (a, b))
    result = torch.zeros(64, columns)
    with emulate(limits) as gpu:
        product[(1,)](a, b, result, columns, depth, (*a.stride(), *b.stride()))
    ((kernel, _),) = gpu.launches
    assert instruction in kernel.asm["ptx"]
    assert torch.equal(result, a.float() @ b.float())
