"""Runs an operator on each process's share of some DTensors.

The operators apply their rules around their ops, and not to them. What an op saves for its backward
then stays with its process, where DTensor cannot redistribute it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate


class Shares:
    """Of a call's tensors, at least one of which is a DTensor. A plain one counts as replicated."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self.mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
        self.replicated = (Replicate(),) * self.mesh.ndim

    def placements(self, tensor: Tensor) -> Sequence[Placement]:
        return tensor.placements if isinstance(tensor, DTensor) else self.replicated

    def local(self, tensor: Tensor | None, placements: Any, gradient_placements: Any = None) -> Any:
        """This process's share, once `tensor` lies as `placements` say."""
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            if not tensor.requires_grad and tuple(placements) == self.replicated:
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh)
        # Even an idle `redistribute` would sum the gradients over the processes in the backward.
        if tensor.placements != tuple(placements):
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=gradient_placements)

    def whole(self, share: Tensor, placements: Any, like: Tensor) -> Tensor:
        """The DTensor that these shares make up. `like` gives its shape and its strides."""
        return DTensor.from_local(
            share, self.mesh, placements, shape=torch.Size(like.shape), stride=like.stride()
        )
