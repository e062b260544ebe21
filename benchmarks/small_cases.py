"""Runs each family of kernels once each way, on shapes small enough for compute-sanitizer."""

import torch

from lswm_kernels import fft_conv, lswm
from lswm_kernels.recurrence import backends

BF16, FP32 = torch.bfloat16, torch.float32
# Ragged sizes, so that every mask matters.
_RECURRENCES = [(BF16, 23), (BF16, 128), (FP32, 128), (BF16, 250)]  # a dtype and a width
_RECURRENCES += [(BF16, 500), (BF16, 515), (FP32, 515)]  # a large cluster, and grids
_CONVOLUTIONS = [
    (BF16, 61, 61),
    (BF16, 2048, 2048),
    (FP32, 2001, 2001),
    (BF16, 40_001, 5),
    (FP32, 40_001, 40_001),
]


def leaves(
    device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> list[torch.Tensor]:
    return [(torch.randn(shape) / 20).to(device, dtype).requires_grad_() for shape in shapes]


def finish(label: str, y: torch.Tensor, inputs: list[torch.Tensor]) -> None:
    results = [y, *torch.autograd.grad(y.sum(), inputs)]
    if not all(result.isfinite().all() for result in results):
        raise SystemExit(f"{label}: a result is not finite")
    print(f"{label}: ran")


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    resets = torch.eye(3, 7, dtype=torch.bool, device=device)
    for dtype, width in _RECURRENCES:
        for name in ("cuda", "triton") if device.type == "cuda" else ("cpu",):
            if backends.BACKENDS[name].unsupported(device, dtype, width) is None:
                inputs = leaves(
                    device, dtype, (3, 7, 2 * width), (2, 6, width, width), (2, 6, width)
                )
                y, _ = lswm(*inputs, lengths=[7, 4, 0], resets=resets, backend=name)
                finish(f"lswm, {name}, {dtype}, width {width}", y, inputs)
    for dtype, length, taps in _CONVOLUTIONS:
        inputs = leaves(device, dtype, *[(3, 2, length)] * 3, (2, taps), (2,))
        u, pre_gate, post_gate, kernel, skip = inputs
        y = fft_conv(u, kernel, skip, pre_gate=pre_gate, post_gate=post_gate)
        finish(f"fft_conv, {dtype}, L = {length}, K = {taps}", y, inputs)
    u, kernel, reverse_kernel = inputs = leaves(device, BF16, (3, 2, 300), (2, 300), (2, 40))
    y = fft_conv(u, kernel, reverse_kernel=reverse_kernel, circular=True)
    finish("fft_conv, circular, with a reverse kernel", y, inputs)


if __name__ == "__main__":
    main()
