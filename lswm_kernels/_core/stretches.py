"""One sequence on several processes, each of which holds a stretch of time.

Everything here works on local tensors. Every process must make the same calls in the same order,
in the backward too, and the gradient of a tensor that all of them hold is the sum of their parts.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def own_slice(sizes: Sequence[int], rank: int) -> slice:
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


class Stretches:
    """How `length` steps lie on a group of processes: in order, cut as `torch.chunk` cuts them."""

    def __init__(self, group: "dist.ProcessGroup", length: int) -> None:
        self.group, self.rank, self.count = group, group.rank(), group.size()
        self.length, most = length, -(-length // self.count)
        self.sizes = [max(0, min(most, length - rank * most)) for rank in range(self.count)]
        self.own = own_slice(self.sizes, self.rank)

    def check_agreement(self, stretch: Tensor, time: int, weights: Sequence[Tensor]) -> None:
        """Raises on every process if they disagree on the cuts, or on each weight's first value."""
        firsts = [weight.detach().flatten()[:1].to(stretch.device).double() for weight in weights]
        sizes = stretch.new_tensor([self.length, stretch.shape[time]], dtype=torch.float64)
        own = torch.cat([sizes, *firsts])
        views = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(views, own, self.group)
        seen = torch.stack(views).cpu()
        lengths, held = seen[:, :2].T.long().tolist()
        if set(lengths) != {self.length} or held != self.sizes:
            raise ValueError(
                "time must be split as torch.chunk splits it, in a DTensor of the whole shape, "
                f"but the processes hold {held} steps of {lengths}"
            )
        if not torch.allclose(seen[:, 2:], seen[:1, 2:], equal_nan=True):
            raise ValueError(
                "the processes have different weights; use distribute_module or distribute_tensor"
            )

    def own_lengths(self, lengths: Tensor) -> Tensor:
        """How much of this process's stretch lies within each row's length."""
        return (lengths - self.own.start).clamp(0, self.sizes[self.rank])

    def join(self, stretch: Tensor, time: int, axis: int, shares: Sequence[int]) -> Tensor:
        """Trades a stretch of all of `axis` for all of time in a share of `axis`."""
        return _Trade.apply(stretch, self.group, (axis, shares), (time, self.sizes))

    def split(self, share: Tensor, time: int, axis: int, shares: Sequence[int]) -> Tensor:
        """Undoes `join`."""
        return _Trade.apply(share, self.group, (time, self.sizes), (axis, shares))

    def receive(self, rank: int, like: Tensor, *inputs: Tensor) -> Tensor:
        """What `send` gives on that process. `inputs` are all that its value may depend on."""
        return _Receive.apply(self.group, rank, like, *inputs)

    def send(self, rank: int, state: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Returns zeros like `state`, and `y`. A backward through either takes in the state's."""
        return _Send.apply(self.group, rank, state, y)


Cut = tuple[int, Sequence[int]]  # an axis, and each process's size along it


class _Trade(torch.autograd.Function):
    """One all-to-all. DTensor's own gathers the whole tensor on a CPU."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, cut: Cut, joined: Cut) -> Tensor:
        ctx.reverse = group, joined, cut
        (cut_axis, cut_sizes), (joined_axis, joined_sizes) = cut, joined
        pieces = tensor.split(list(cut_sizes), cut_axis)
        shape = list(pieces[group.rank()].shape)
        shapes = [[*shape[:joined_axis], size, *shape[joined_axis + 1 :]] for size in joined_sizes]
        sent, received = [piece.numel() for piece in pieces], [math.prod(each) for each in shapes]
        # Where an axis is outermost, its pieces already lie one after another.
        if math.prod(tensor.shape[:cut_axis]) == 1:
            outgoing = tensor.contiguous().view(-1)
        else:
            outgoing = tensor.new_empty(tensor.numel())
            for piece, place in zip(pieces, outgoing.split(sent), strict=True):
                place.view(piece.shape).copy_(piece)
        shape[joined_axis] = sum(joined_sizes)
        incoming = tensor.new_empty(shape)
        dist.all_to_all_single(incoming.view(-1), outgoing, received, sent, group)
        del outgoing
        if math.prod(shape[:joined_axis]) == 1:
            return incoming
        arrived = zip(incoming.view(-1).split(received), shapes, strict=True)
        return torch.cat([piece.view(each) for piece, each in arrived], joined_axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(gradient, *ctx.reverse), None, None, None


class _Receive(torch.autograd.Function):
    """The inputs only tie this into autograd wherever the sender's `_Send` is."""

    @staticmethod
    def forward(ctx: Any, group: Any, rank: int, like: Tensor, *inputs: Tensor) -> Tensor:
        ctx.group, ctx.rank = group, rank
        state = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(state, group=group, group_src=rank)
        return state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dist.send(gradient.contiguous(), group=ctx.group, group_dst=ctx.rank)
        # `like` must get a gradient on every process, since a collective sums those.
        return None, None, torch.zeros_like(gradient), *[None] * (len(ctx.needs_input_grad) - 3)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, rank: int, state: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        ctx.group, ctx.rank = group, rank
        dist.send(state.contiguous(), group=group, group_dst=rank)
        return torch.zeros_like(state), y.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, unused: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        dstate = torch.empty_like(unused, memory_format=torch.contiguous_format)
        dist.recv(dstate, group=ctx.group, group_src=ctx.rank)
        return None, None, dstate, dy
