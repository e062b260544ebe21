"""Initial values of one cell's weight [..., 6, d, d] and bias [..., 6, d]."""

import torch
from torch import Tensor

INITS = ("balanced", "published", "long_memory")

_FORGET, _INPUT, _V, _OUTPUT = 0, 1, 4, 5
_QKV = slice(2, 5)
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
        # The layer's number flips the sign of h, so that its constant part does not build up in
        # the residual sum.
        offset[..., _QKV, :] = _qkv_away_from_zero(offset, flip=layer % 2)
        # Most channels forget at once, and the last few of each head remember for up to 18 steps.
        offset[..., _FORGET, :] = 10 * torch.linspace(0, 1, shape[-1]) ** 5 - 2
        offset[..., _INPUT, :], offset[..., _OUTPUT, :] = -0.5, 3
    return offset


def _qkv_away_from_zero(bias: Tensor, flip: int = 0) -> Tensor:
    """Biases [..., 3, d] for q, k and v, whose product h passes no signal while they are near 0."""
    first = bias[..., :1, :]
    features = torch.arange(first.numel(), device=bias.device).view_as(first) ^ flip
    # Three bits of a feature's number give the signs, so that all eight patterns occur equally.
    return 0.6 * (1 - 2 * (features >> torch.arange(3, device=bias.device)[:, None] & 1))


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
    bias[..., _QKV, :] = _qkv_away_from_zero(bias)
    bias[..., _V, :] /= root
    weight[..., _V, :, :] /= root[..., None]
