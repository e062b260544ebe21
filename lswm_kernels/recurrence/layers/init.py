"""Initial values of one cell's weight [..., 6, d, d] and bias [..., 6, d]."""

import torch
from torch import Tensor

from lswm_kernels.recurrence.reference import gate

INITS = ("balanced", "published", "long_memory")

_FORGET, _INPUT, _Q, _K, _V, _OUTPUT = range(6)
_QKV = slice(_Q, _OUTPUT)
_SHORTEST_MEMORY, _LONGEST_MEMORY = 2, 100_000  # steps; half the longest must fit in fp16
_MOST_SHUT = 10  # at 30, bf16 puts an error of 4% on the input's gradient after training


@torch.no_grad()
def initialise(init: str, weight: Tensor, bias: Tensor) -> None:
    bound = weight.shape[-1] ** -0.5  # as in nn.Linear
    weight.uniform_(-bound, bound)
    if init == "balanced":
        weight[..., (_FORGET, _INPUT, _OUTPUT), :, :] /= 4  # the gates start near their offsets
        bias.zero_()
        return
    bias.uniform_(-bound, bound)
    bias[..., _FORGET, :] = 3
    bias[..., _INPUT, :] = bias[..., _OUTPUT, :] = 0
    if init == "long_memory":
        _lengthen_memory(weight, bias)


def input_gain(init: str, layer: int) -> float:
    """The factor on a cell's input, which must stand out against the h and c added to it."""
    # The upper layers get none: with 2 or more, SGD at a high rate can drive them into chaos.
    return 3.0 if init == "balanced" and layer == 0 else 1.0


def output_gain(init: str) -> float:
    """The default factor on a layer's y and h. A power of two keeps a state's round trip exact."""
    return 4.0 if init == "balanced" else 1.0


def bias_offset(init: str, shape: torch.Size, layer: int) -> Tensor | None:
    """What is always added to a bias of this shape. It outlasts weight decay and zeroed biases."""
    if init != "balanced":
        return None
    with torch.device("cpu"):
        offset = torch.zeros(shape)
        # Two neighbours share their signs. The layer's number flips the sign of q, so that no
        # constant part of h builds up in the residual sum.
        offset[..., _QKV, :] = 0.9 * _signs((_feature_numbers(offset) // 2) ^ (layer % 2))
        # Each feature has either k or v centred on 0. Then h follows the input about a mean of 0,
        # as an LSTM's does, and the head's other features still carry the input into that k or v.
        if shape[-1] > 1:
            offset[..., _V, 0::2] = offset[..., _K, 1::2] = 0
        # Most channels forget at once, and the last few of each head remember for up to 18 steps.
        forget = 9 * torch.linspace(0, 1, shape[-1]) ** 5 - 1
        memory = 1 / (1 - gate(forget))
        # An input gate of 1/2τ makes c an average over τ steps. A sum would multiply any change
        # of k's or v's bias by τ, and SGD at a high rate would then diverge.
        offset[..., _FORGET, :], offset[..., _INPUT, :] = forget, 1 - memory
        offset[..., _OUTPUT, :] = 3
    return offset


def _feature_numbers(bias: Tensor) -> Tensor:
    """0, 1, 2 and so on through all heads, as [..., 1, d]."""
    first = bias[..., :1, :]
    return torch.arange(first.numel(), device=bias.device).view_as(first)


def _signs(numbers: Tensor) -> Tensor:
    """Signs [..., 3, d] for the biases of q, k and v, which let no input in while they are near 0.

    They are three bits of each number, so that all eight patterns occur equally.
    """
    return 1 - 2 * (numbers >> torch.arange(3, device=numbers.device)[:, None] & 1)


def _lengthen_memory(weight: Tensor, bias: Tensor) -> None:
    """Tallec and Ollivier's chrono init (arXiv 1804.11188), reworked for softsign gates."""
    width = bias.shape[-1]
    # One draw from each of `width` equal steps of log τ, so that every head has every time scale.
    draws = torch.rand_like(bias[..., _FORGET, :], dtype=torch.float32)
    spread = (torch.arange(width, device=bias.device) + draws) / width
    memory = _SHORTEST_MEMORY * (_LONGEST_MEMORY / _SHORTEST_MEMORY) ** spread
    # A forget gate with bias τ/2 − 1 is 1 − 1/τ, so its channel remembers for about τ steps.
    bias[..., _FORGET, :] = memory / 2 - 1
    # An input gate with bias 1 − g is 1/2g, and weights g times as large still let an input open
    # it. Rounding its input to 16 bits spoils its gradient in proportion to g, so g has a limit.
    root = (memory / 2).sqrt()
    shut = root.clamp(max=_MOST_SHUT)
    bias[..., _INPUT, :] = 1 - shut
    weight[..., _INPUT, :, :] *= shut[..., None]
    # A channel adds up τ values of v, so v starts smaller by √(τ/2), and noise does not fill it.
    bias[..., _QKV, :] = 0.6 * _signs(_feature_numbers(bias))
    bias[..., _V, :] /= root
    weight[..., _V, :, :] /= root[..., None]
