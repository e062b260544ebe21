"""Runs an operator or a layer on each process's share of some DTensors.

The operators apply their rules around their ops, and not to them. What an op saves for its backward
then stays with its process, where DTensor cannot redistribute it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lswm_kernels._core.stretches import Stretches

Weights = Iterable[Tensor | None]


class Shares:
    """Of a call's tensors, at least one of which is a DTensor. A plain one counts as replicated."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self.mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
        self.replicated = (Replicate(),) * self.mesh.ndim

    def placements(self, tensor: Tensor) -> Sequence[Placement]:
        return tensor.placements if isinstance(tensor, DTensor) else self.replicated

    def distributed(self, tensor: Tensor) -> DTensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self.mesh)

    def local(self, tensor: Tensor | None, placements: Any, gradient_placements: Any = None) -> Any:
        """This process's share, once `tensor` lies as `placements` say."""
        if tensor is None:
            return None
        plain = not isinstance(tensor, DTensor) and not tensor.requires_grad
        if plain and tuple(placements) == self.replicated:
            return tensor
        placed = self.distributed(tensor)
        # Even an idle `redistribute` would sum the gradients over the processes in the backward.
        if placed.placements != tuple(placements):
            placed = placed.redistribute(placements=placements)
        return placed.to_local(grad_placements=gradient_placements)

    def whole(self, share: Tensor, placements: Any, like: Tensor) -> DTensor:
        """The DTensor that these shares make up. `like` gives its shape and its strides."""
        return DTensor.from_local(
            share, self.mesh, placements, shape=torch.Size(like.shape), stride=like.stride()
        )

    def stretches(self, sequence: Tensor, time: int, weights: Weights) -> Stretches | None:
        """How `sequence` is split along its axis `time`, if it is. `weights` must not be."""
        dims = [dim for dim, own in enumerate(self.placements(sequence)) if own.is_shard(time)]
        if not dims:
            return None
        if len(dims) > 1:
            raise ValueError(
                "time can be split along only one dimension of the mesh; flatten the others into it"
            )
        given = [weight for weight in weights if weight is not None]
        if any(self.placements(weight)[dims[0]].is_shard() for weight in given):
            raise ValueError("weights must be replicated where the mesh splits time")
        stretches = Stretches(self.mesh.get_group(dims[0]), sequence.shape[time])
        plain = [weight for weight in given if not isinstance(weight, DTensor)]
        stretches.check_agreement(self.distributed(sequence).to_local(), time, plain)
        return stretches


class LayerShares(Shares):
    """For a layer whose input [B, T, ...] is split by time, and perhaps by rows too.

    The layer runs on local tensors, since DTensor's own rules could gather the sequence.
    """

    def __init__(self, x: Tensor, layer: nn.Module) -> None:
        super().__init__(x)
        self.sequences, self._shape = tuple(self.placements(x)), x.shape[:2]
        if not set(self.sequences) <= {Shard(0), Shard(1), Replicate()}:
            raise ValueError(
                "an input that is split by time can otherwise be split only by rows, but its "
                f"placements are {self.sequences}"
            )
        self._layer = layer
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            self._check_replicated(name, tensor)
        self.over_time: Any = self.stretches(x, 1, layer.parameters())
        self.x = self.local(x, self.sequences)

    def by_rows(self, axis: int, over_time: Placement | None = None) -> list[Placement]:
        """For a tensor with the input's rows along `axis`, which is whole in time by default."""
        known = {Shard(0): Shard(axis), Replicate(): Replicate()}
        return [
            known.get(own, Replicate() if over_time is None else over_time)
            for own in self.sequences
        ]

    def own_rows(self, tensor: Tensor | None, axis: int = 0) -> Any:
        """This process's rows of such a tensor."""
        return self.local(tensor, self.by_rows(axis), self.by_rows(axis, Partial()))

    def sequence(self, y: Tensor) -> DTensor:
        """The output whose share is `y`, which lies as the input does."""
        like = torch.empty(*self._shape, *y.shape[2:], device="meta")
        return self.whole(y.contiguous(), self.sequences, like)

    @contextmanager
    def local_weights(self) -> Iterator[None]:
        """Within this, the layer's parameters and buffers read as plain local tensors."""
        gradients = [own if own == Replicate() else Partial() for own in self.sequences]
        shadowed = []
        try:
            for module in self._layer.modules():
                own = (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                )
                for name, tensor in own:
                    # An instance's own attribute hides the parameter, which stays registered.
                    vars(module)[name] = self.local(tensor, self.replicated, gradients)
                    shadowed.append((module, name))
            yield
        finally:
            for module, name in shadowed:
                del vars(module)[name]

    def _check_replicated(self, name: str, tensor: Tensor) -> None:
        if isinstance(tensor, DTensor) and (
            tensor.device_mesh != self.mesh or tensor.placements != self.replicated
        ):
            raise ValueError(
                f"with an input that is split by time, `{name}` must be replicated on the input's "
                f"mesh, but it is {tensor.placements} on {tensor.device_mesh}. Use "
                "distribute_module, and give fully_shard the whole layer or what holds it"
            )
