"""A split whose chunks' gradients are written straight to their places in the whole one.

That saves `H3Conv` a copy of its largest gradient, which is about a sixth of a training step. Where
a compiler or a transform is watching, each function here is the plain torch operation.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.ops import in_forward_mode
from lswm_kernels._core.tensors import is_plain
from lswm_kernels.conv.backends.contract import empty_rows

Place = Callable[[Tensor], Tensor | None]


def split_channels(rows: Tensor, count: int) -> tuple[Tensor, ...]:
    """`rows.chunk(count, 1)`, whose backward pass need not concatenate.

    An operation that reads a chunk can ask `gradient_place` where that chunk's gradient belongs in
    the whole one, and write it there. If any does not, the gradients are concatenated as usual.
    """
    if not (rows.requires_grad and is_plain(rows)) or in_forward_mode(rows):
        return rows.chunk(count, 1)
    return _Split.apply(rows, count)


def gradient_place(rows: Tensor | None) -> Place | None:
    """For a chunk from `split_channels`: a function that claims its place in the backward pass.

    The function takes the gradient that came in, and gives None if there is no place after all.
    """
    if rows is None or (whole := getattr(rows.grad_fn, "whole_gradient", None)) is None:
        return None
    return functools.partial(whole.claim, rows.output_nr)


def _may_write(incoming: Tensor) -> bool:
    """Whether nothing will differentiate or batch this backward pass."""
    return not torch.is_grad_enabled() and is_plain(incoming)


class _WholeGradient:
    """The gradient of a split tensor, while its chunks are being filled in."""

    def __init__(self, rows: Tensor, count: int) -> None:
        self.like, self.count = rows.new_empty(()).expand(rows.shape), count
        self.whole: Tensor | None = None
        self.claimed: set[int] = set()

    def claim(self, index: int, incoming: Tensor) -> Tensor | None:
        """None for the second reader of a chunk, whose gradient autograd has to add."""
        if index in self.claimed or not _may_write(incoming):
            return None
        if self.whole is None:
            self.whole = empty_rows(self.like, channel_major=True)
        self.claimed.add(index)
        return self.whole.chunk(self.count, 1)[index]

    def assemble(self, chunks: tuple[Tensor, ...]) -> Tensor:
        whole, self.whole, self.claimed = self.whole, None, set()
        if whole is None or not all(map(_may_write, chunks)):
            return torch.cat(chunks, 1)
        in_place = all(map(Tensor.is_set_to, chunks, whole.chunk(self.count, 1)))
        return whole if in_place else torch.cat(chunks, 1)


class _Split(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, count: int) -> tuple[Tensor, ...]:
        return rows.chunk(count, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Any) -> None:
        ctx.whole_gradient = _WholeGradient(*inputs)

    @staticmethod
    def backward(ctx: Any, *chunks: Tensor) -> tuple[Tensor, None]:
        return ctx.whole_gradient.assemble(chunks), None


def by_head(rows: Tensor, head_dim: int, axis: int) -> Tensor:
    """[B, H, L] -> [heads, head_dim, head_dim, B, L], repeated along `axis`, which is 1 or 2."""
    if not is_plain(rows) or (place := gradient_place(rows)) is None:
        return _by_head(rows, head_dim).unsqueeze(axis)
    return _RepeatedByHead.apply(rows, head_dim, axis, place)


def _by_head(rows: Tensor, head_dim: int) -> Tensor:
    return rows.transpose(0, 1).unflatten(0, (-1, head_dim))


class _RepeatedByHead(torch.autograd.Function):
    """Sums the repeats' gradients straight into their place."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, head_dim: int, axis: int, place: Place) -> Tensor:
        return _by_head(rows, head_dim).unsqueeze(axis).expand(-1, head_dim, head_dim, -1, -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, ctx.axis, ctx.place = inputs

    @staticmethod
    def backward(ctx: Any, repeats: Tensor) -> tuple[Tensor, None, None, None]:
        if (gradient := ctx.place(repeats)) is None:
            return repeats.sum(ctx.axis).flatten(0, 1).transpose(0, 1), None, None, None
        torch.sum(repeats, ctx.axis, out=_by_head(gradient, repeats.shape[1]))
        return gradient, None, None, None
