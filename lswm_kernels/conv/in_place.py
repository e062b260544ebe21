"""Splits and joins whose results are written straight to their places, and so are never copied.

Each is the plain torch operation where a compiler, an exporter or a transform is watching.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from lswm_kernels._torch_compat import needs_dispatcher
from lswm_kernels.autograd import is_plain_backward
from lswm_kernels.conv.layouts import empty_rows


def split_channels(rows: Tensor, count: int) -> tuple[Tensor, ...]:
    """`rows.chunk(count, 1)`, whose backward pass need not concatenate.

    An operation that reads a chunk can ask `gradient_place` where that chunk's gradient belongs in
    the whole one, and write it there. If any does not, the gradients are concatenated as usual.
    """
    if not rows.requires_grad or needs_dispatcher([rows]):
        return rows.chunk(count, 1)
    return _Split.apply(rows, count)


def gradient_place(rows: Tensor | None) -> Callable[[], Tensor | None] | None:
    """For a chunk from `split_channels`: a function that claims its place, in the backward pass."""
    if rows is None or torch.compiler.is_compiling():
        return None
    if (whole := getattr(rows.grad_fn, "whole_gradient", None)) is None:
        return None
    index = rows.output_nr
    return lambda: whole.claim(index)


class _WholeGradient:
    """The gradient of a split tensor, while its chunks are being filled in."""

    def __init__(self, rows: Tensor, count: int) -> None:
        self.like, self.count = rows.new_empty(()).expand(rows.shape), count
        self.whole: Tensor | None = None
        self.claimed: set[int] = set()

    def claim(self, index: int) -> Tensor | None:
        """None for the second reader of a chunk, whose gradient autograd has to add."""
        if index in self.claimed:
            return None
        if self.whole is None:
            self.whole = empty_rows(self.like, channel_major=True)
        self.claimed.add(index)
        return self.whole.chunk(self.count, 1)[index]

    def assemble(self, chunks: tuple[Tensor, ...]) -> Tensor:
        whole, self.whole, self.claimed = self.whole, None, set()
        if whole is None or not is_plain_backward(chunks):
            return torch.cat(chunks, 1)
        in_place = all(map(Tensor.is_set_to, chunks, whole.chunk(self.count, 1)))
        return whole if in_place else torch.cat(chunks, 1)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.whole_gradient = _WholeGradient(rows, count)
        return rows.chunk(count, 1)

    @staticmethod
    def backward(ctx: Any, *chunks: Tensor) -> tuple[Tensor, None]:
        return ctx.whole_gradient.assemble(chunks), None


def by_head(rows: Tensor, head_dim: int, axis: int) -> Tensor:
    """[B, H, L] -> [heads, head_dim, head_dim, B, L], repeated along `axis`, which is 1 or 2."""
    place = gradient_place(rows)
    if place is None or needs_dispatcher([rows]):
        return _by_head(rows, head_dim).unsqueeze(axis)
    return _RepeatedByHead.apply(rows, head_dim, axis, place)


def _by_head(rows: Tensor, head_dim: int) -> Tensor:
    return rows.transpose(0, 1).unflatten(0, (-1, head_dim))


class _RepeatedByHead(torch.autograd.Function):
    """Sums the repeats' gradients straight into their place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, head_dim: int, axis: int, place: Any) -> Tensor:
        ctx.axis, ctx.place = axis, place
        return _by_head(rows, head_dim).unsqueeze(axis).expand(-1, head_dim, head_dim, -1, -1)

    @staticmethod
    def backward(ctx: Any, repeats: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = ctx.place() if is_plain_backward([repeats]) else None
        if gradient is None:
            return repeats.sum(ctx.axis).flatten(0, 1).transpose(0, 1), None, None, None
        torch.sum(repeats, ctx.axis, out=_by_head(gradient, repeats.shape[1]))
        return gradient, None, None, None


def joined_gelu(parts: list[Tensor]) -> Tensor:
    """`gelu(torch.cat(parts))`, where each part's result is written straight to its place."""
    if len(parts) == 1:
        return gelu(parts[0])
    return gelu(torch.cat(parts)) if needs_dispatcher(parts) else _JoinedGelu.apply(*parts)


class _JoinedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        joined = parts[0].new_empty(len(parts) * len(parts[0]), *parts[0].shape[1:])
        for part, place in zip(parts, joined.chunk(len(parts)), strict=True):
            torch.ops.aten.gelu.out(part, out=place)
        return joined

    @staticmethod
    def backward(ctx: Any, joined: Tensor) -> tuple[Tensor, ...]:
        parts = ctx.saved_tensors
        return tuple(map(torch.ops.aten.gelu_backward, joined.chunk(len(parts)), parts))
