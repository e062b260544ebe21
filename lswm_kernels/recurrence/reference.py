"""The specification of the LSWM 2.0 recurrence, in plain PyTorch."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softsign

from lswm_kernels._core.tensors import widened

State = tuple[Tensor, ...]  # h, c, q, k, v
DEFAULT_STATE = (0.0, 0.0, 1.0, 1.0, 1.0)


class Control(IntEnum):
    """What a row does at one step. Any value may follow any other."""

    RUN = 0
    RESET = 1  # run from the default state; no gradient reaches the state before
    HOLD = 2  # padding: y = dx = 0, x and dy may be NaN, state and dstate pass through unchanged


def control_of(padding: Tensor | None, resets: Tensor | None) -> Tensor | None:
    """The `Control` values for two boolean masks [B, T]."""
    control = None if resets is None else resets.to(torch.uint8)  # true becomes RESET
    if padding is None:
        return control
    if control is None:
        control = torch.zeros_like(padding, dtype=torch.uint8)
    return control.masked_fill(padding, Control.HOLD.value)


def gate(a: Tensor) -> Tensor:
    return (softsign(a) + 1) / 2


def linear(a: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """a [B, H·d], weight [H, d, d] and bias [H, d]: one `nn.Linear` for each head."""
    heads, width = bias.shape
    if heads == 1:
        return torch.addmm(bias.squeeze(0), a, weight.squeeze(0).T)
    by_head = a.unflatten(1, (heads, width)).transpose(0, 1)
    return torch.baddbmm(bias[:, None], by_head, weight.mT).transpose(0, 1).flatten(1)


def step(x: Tensor, state: State, weights: tuple[Tensor, ...], biases: tuple[Tensor, ...]) -> State:
    h, c, q, k, v = state
    wf, wi, wq, wk, wv, wo = weights
    bf, bi, bq, bk, bv, bo = biases
    u = x + h + softsign(c)
    q = linear(u * softsign(q), wq, bq)
    k = linear(u * softsign(k), wk, bk)
    v = linear(u * softsign(v), wv, bv)
    c = gate(linear(u, wf, bf)) * c + gate(linear(u, wi, bi)) * k * v
    h = gate(linear(c, wo, bo)) * softsign(c * q)
    return h, c, q, k, v


def controlled_step(
    x: Tensor,
    control: Tensor | None,
    state: State,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor, ...],
    grad_clip: float | None = None,
) -> tuple[Tensor, State]:
    """The output and the next state, where each row runs, restarts or holds as control [B] says."""
    start = state
    if grad_clip is not None:
        start = tuple(ClampGradient.apply(field, grad_clip) for field in state)
    if control is None:
        after = step(x, start, weights, biases)
        return after[0], after
    fresh, live = control[:, None] == Control.RESET.value, control[:, None] != Control.HOLD.value
    start = tuple(s.masked_fill(fresh, d) for s, d in zip(start, DEFAULT_STATE, strict=True))
    after = step(x.where(live, 0), start, weights, biases)
    kept = tuple(new.where(live, old) for new, old in zip(after, state, strict=True))
    return after[0].where(live, 0), kept


def recurrence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: State,
    control: Tensor | None = None,
    grad_clip: float | None = None,
) -> tuple[Tensor, State]:
    """x [B, T, H·d], weight [H, 6, d, d], bias [H, 6, d] and state, all of one dtype."""
    weights, biases = weight.unbind(1), bias.unbind(1)
    outputs = []
    # Indexing x[:, t] instead would make autograd's backward quadratic in T.
    for t, x_t in enumerate(x.unbind(1)):
        control_t = None if control is None else control[:, t]
        y_t, state = controlled_step(x_t, control_t, state, weights, biases, grad_clip)
        outputs.append(y_t)
    if not outputs:  # still a function of every input, so that each gets a gradient
        return x + weight.sum() + bias.sum(), state
    return torch.stack(outputs, 1), state


def in_reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """x [B, T, D] with each row reversed within its length. Padding stays where it is."""
    if lengths is None:
        return x.flip(1)
    t, lengths = torch.arange(x.shape[1], device=x.device), lengths[:, None].clamp(max=x.shape[1])
    # `take_along_dim` would tie a traced program to one length.
    return x.gather(1, torch.where(t < lengths, lengths - 1 - t, t)[..., None].expand_as(x))


def half_in_reverse(x: Tensor, lengths: Tensor | None, features: int) -> Tensor:
    """The second half of `features` in reverse. An x of half that width stands for both halves."""
    first, second = x.chunk(2, 2) if x.shape[2] == features else (x, x)
    return torch.cat([first, in_reverse(second, lengths)], 2)


class ClampGradient(torch.autograd.Function):
    """The identity, with its gradient clamped to ±limit."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, limit: float) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.clamp(-ctx.limit, ctx.limit), None


# This far above the limit, y depends only on x's direction, to fp64's precision. Larger input is
# shrunk to this size first, so that its squares do not overflow.
_LARGEST = 2.0**30


def scaled_input(x: Tensor, input_scale: Tensor, width: int) -> Tensor:
    """Scales a cell's input: by a constant gain, and down again where it is large.

    The input multiplies the recurrence's own gain, so a large one makes the cell chaotic. For each
    head and step, with g the gain and L the limit,

        y = x / √(1 / g² + mean(x²) / L²)

    which is g·x for a small x, and has an RMS below L for any x. A limit of 0 means none. So does
    an infinite one, which programs exported by release 0.2 hold.

    x is [B, T, H·width], and `input_scale` holds g and L.
    """
    floor, slope = scale_coefficients(input_scale, width)
    heads = x.unflatten(-1, (-1, width))
    heads = widened(heads) * shrinkage_for(heads.detach().abs().amax(-1, keepdim=True), slope)
    scale = scale_for(heads.square().sum(-1, keepdim=True), floor, slope)
    return (heads * scale).to(x.dtype).flatten(-2)


def scale_coefficients(input_scale: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """`floor` and `slope`, for y = x / √(floor + slope · Σx²)."""
    floor, inverse_square_limit = input_scale.pow(-2).unbind()
    return floor, (inverse_square_limit / width).masked_fill(input_scale[1] == 0, 0)


def shrinkage_for(largest: Tensor, slope: Tensor) -> Tensor:
    """The factor that brings a head with this largest element down to `_LARGEST`, or 1."""
    return (_LARGEST / widened(largest)).clamp(max=1).where(slope > 0, 1)


def scale_for(sum_of_squares: Tensor, floor: Tensor, slope: Tensor) -> Tensor:
    # With no limit the sum may have overflowed, and 0 · inf would be NaN.
    return (floor + slope * sum_of_squares.where(slope > 0, 0)).rsqrt()
