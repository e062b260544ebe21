"""The recurrence on DTensors. Rows and heads are independent, so each process runs its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from lswm_kernels._core.sharding import Shares
from lswm_kernels.recurrence.functional import Inputs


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
    run: Callable[[Inputs], tuple[Tensor, Tensor]], inputs: Inputs
) -> tuple[Tensor, Tensor]:
    shares, (rows, _, features) = Shares(*inputs), inputs.x.shape
    sequences, control, parameters, gradients = zip(*_splits(shares, inputs), strict=True)
    y, final = run(
        Inputs(
            shares.local(inputs.x, sequences),
            shares.local(inputs.weight, parameters, gradients),
            shares.local(inputs.bias, parameters, gradients),
            shares.local(inputs.state, sequences),
            shares.local(inputs.control, control),
            shares.local(inputs.input_scale, shares.replicated),
            shares.local(inputs.output_gain, shares.replicated),
        )
    )

    def whole(share: Tensor) -> Tensor:
        like = torch.empty(rows, share.shape[1], features, device="meta")
        return shares.whole(share.contiguous(), sequences, like)

    return whole(y), whole(final)


def _splits(shares: Shares, inputs: Inputs) -> list[Split]:
    """Follows how x and the weight lie. A split of time, or of one head, is gathered."""
    splits, has_heads = [], inputs.weight.dim() == 4
    heads = len(inputs.weight) if has_heads else 1
    placed = zip(shares.placements(inputs.x), shares.placements(inputs.weight), strict=True)
    for processes, (x, weight) in zip(shares.mesh.shape, placed, strict=True):
        if x == Shard(0):
            splits.append(_BY_ROWS)
        elif (x == Shard(2) or weight == Shard(0)) and has_heads and heads % processes == 0:
            splits.append(_BY_HEADS)
            heads //= processes
        else:
            splits.append(_WHOLE)
    return splits
