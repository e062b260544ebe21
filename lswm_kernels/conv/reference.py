"""The specification of the long convolution, in plain PyTorch."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda a: a,
    "silu": silu,
    "gelu": gelu,
}


def convolution(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    reverse_kernel: Tensor | None = None,
    circular: bool = False,
    resets: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`fft_conv`, with tensors that are all fp32 or all fp64."""
    z = u if pre_gate is None else u * pre_gate
    if u.numel() == 0:  # torch.fft refuses it; still a function of each kernel, for its gradient
        y = z + kernel.sum() + (0 if reverse_kernel is None else reverse_kernel.sum())
    elif resets is None:
        y = filtered(z, kernel, reverse_kernel, circular)
    else:
        rows = [
            torch.cat(
                [filtered(part, kernel, reverse_kernel) for part in documents(row, starts)], -1
            )
            for row, starts in zip(z, resets, strict=True)
        ]
        y = torch.stack(rows)
    return finished(y, z, skip, bias, activation, post_gate)


def finished(
    y: Tensor,
    z: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    post_gate: Tensor | None,
) -> Tensor:
    """The elementwise steps that follow the convolution y of z."""
    if skip is not None:
        y = y + for_each_channel(skip, z.shape[1])[:, None] * z
    y = ACTIVATIONS[activation](y if bias is None else y + bias[:, None])
    return y if post_gate is None else y * post_gate


def filtered(
    z: Tensor, kernel: Tensor, reverse_kernel: Tensor | None, circular: bool = False
) -> Tensor:
    """z [..., H, L] convolved with both kernels."""
    channels, length = z.shape[-2:]
    # Without wrapping, taps past L reach nothing, and L zeros keep the two ends apart.
    period, reach = (length, None) if circular else (2 * length, length)
    response = wrap(kernel[:, :reach], period)
    if reverse_kernel is not None:
        response = response + wrap(reverse_kernel[:, :reach], period).flip(1)
    spectrum = torch.fft.rfft(z, period) * for_each_channel(torch.fft.rfft(response), channels)
    return torch.fft.irfft(spectrum, period)[..., :length]


def wrap(taps: Tensor, period: int) -> Tensor:
    """[G, K] -> [G, period]: taps that lie a period apart add up."""
    laps = taps.shape[1] // period + 1
    return pad(taps, (0, laps * period - taps.shape[1])).unflatten(1, (laps, period)).sum(1)


def for_each_channel(shared: Tensor, channels: int) -> Tensor:
    """[G, ...] -> [H, ...]: channel h takes row h // (H / G)."""
    if shared.shape[0] == channels:
        return shared
    return shared[:, None].expand(-1, channels // shared.shape[0], *shared.shape[1:]).flatten(0, 1)


def documents(row: Tensor, starts: Tensor) -> list[Tensor]:
    """`row` [..., L], cut before each position where `starts` [L] is true."""
    edges = [0, *(starts[1:].nonzero()[:, 0] + 1).tolist(), len(starts)]
    return [row[..., begin:end] for begin, end in pairwise(edges)]
