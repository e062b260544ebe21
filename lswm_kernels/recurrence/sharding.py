"""The recurrence on DTensors. Rows and heads are independent, so each process runs its own share.

The rule is applied around the op and not to it. What a backend saves has a layout of its own, so it
must stay with its process, where DTensor cannot redistribute it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lswm_kernels._torch_compat import register_sharding


class Split(NamedTuple):
    """Where each kind of tensor lies, along one dimension of the mesh."""

    features: Placement  # x, y and the state
    control: Placement
    parameters: Placement
    parameter_gradients: Placement


_WHOLE = Split(Replicate(), Replicate(), Replicate(), Replicate())
_BY_ROWS = Split(Shard(0), Shard(0), Replicate(), Partial())
_BY_HEADS = Split(Shard(2), Replicate(), Shard(0), Shard(0))


def run_locally(
    run: Callable[..., tuple[Tensor, Tensor]],
    state: Tensor | None,
    control: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Calls `run` on this process's share. A plain tensor counts as replicated."""
    mesh = next(tensor.device_mesh for tensor in (x, weight) if isinstance(tensor, DTensor))

    def distributed(tensor: Tensor) -> DTensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)

    def local(tensor: Tensor | None, placements: Any, gradients: Any = None) -> Tensor | None:
        if tensor is None:
            return None
        placed = distributed(tensor)
        # Even an idle `redistribute` would sum the gradients over the processes in the backward.
        if placed.placements != tuple(placements):
            placed = placed.redistribute(placements=placements)
        return placed.to_local(grad_placements=gradients)

    splits = _splits(distributed(x), distributed(weight))
    features, rows, parameters, gradients = zip(*splits, strict=True)
    y, final = run(
        local(state, features),
        local(control, rows),
        local(x, features),
        local(weight, parameters, gradients),
        local(bias, parameters, gradients),
        local(input_scale, [Replicate()] * mesh.ndim),
    )

    def whole(share: Tensor) -> Tensor:
        shape = torch.Size((x.shape[0], share.shape[1], x.shape[2]))
        stride = (shape[1] * shape[2], shape[2], 1)
        return DTensor.from_local(share.contiguous(), mesh, features, shape=shape, stride=stride)

    return whole(y), whole(final)


def _splits(x: DTensor, weight: DTensor) -> list[Split]:
    """Follows how x and the weight lie. A split of time, or of one head, is gathered."""
    splits, heads = [], len(weight) if weight.dim() == 4 else 1
    for dim, processes in enumerate(x.device_mesh.shape):
        by_heads = x.placements[dim] == Shard(2) or weight.placements[dim] == Shard(0)
        if x.placements[dim] == Shard(0):
            splits.append(_BY_ROWS)
        elif by_heads and weight.dim() == 4 and heads % processes == 0:
            splits.append(_BY_HEADS)
            heads //= processes
        else:
            splits.append(_WHOLE)
    return splits


@register_sharding(torch.ops.lswm_kernels.lengths_in_range.default)
def _lengths(lengths: Any, steps: int) -> list[Any]:
    return [([placement], [placement]) for placement in (Replicate(), Shard(0))]
