"""The recurrence on DTensors. Each process runs its own rows, heads or stretch of time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from lswm_kernels._core.sharding import Shares
from lswm_kernels.recurrence.functional import Inputs, Options, run
from lswm_kernels.recurrence.integrations.time_split import over_time


class Split(NamedTuple):
    """Where each kind of tensor lies, along one dimension of the mesh."""

    sequences: Placement  # x and y
    state: Placement
    state_parts: Placement  # of the final state, and of the first state's gradient
    control: Placement
    parameters: Placement
    parameter_gradients: Placement


_WHOLE = Split(*[Replicate()] * 6)
_BY_ROWS = Split(Shard(0), Shard(0), Shard(0), Shard(0), Replicate(), Partial())
_BY_TIME = Split(Shard(1), Replicate(), Partial(), Replicate(), Replicate(), Partial())
_BY_HEADS = Split(Shard(2), Shard(2), Shard(2), Replicate(), Shard(0), Shard(0))


def run_locally(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    shares, (rows, steps, features) = Shares(*inputs), inputs.x.shape
    splits = zip(*_splits(shares, inputs), strict=True)
    sequences, state, state_parts, control, parameters, gradients = splits
    share = Inputs(
        shares.local(inputs.x, sequences),
        shares.local(inputs.weight, parameters, gradients),
        shares.local(inputs.bias, parameters, gradients),
        shares.local(inputs.state, state, state_parts),
        shares.local(inputs.control, control),
        shares.local(inputs.input_scale, shares.replicated),
        shares.local(inputs.output_gain, shares.replicated),
    )
    stretches = shares.stretches(inputs.x, 1, (inputs.weight, inputs.bias))
    y, final = over_time(stretches, share, options) if stretches else run(share, options)
    y = shares.whole(y.contiguous(), sequences, torch.empty(rows, steps, features, device="meta"))
    parts = shares.whole(final, state_parts, torch.empty(rows, 5, features, device="meta"))
    return y, parts.redistribute(placements=state) if stretches else parts


def _splits(shares: Shares, inputs: Inputs) -> list[Split]:
    """Follows how x and the weight lie. A split within one head is gathered."""
    splits, has_heads = [], inputs.weight.dim() == 4
    heads = len(inputs.weight) if has_heads else 1
    placed = zip(shares.placements(inputs.x), shares.placements(inputs.weight), strict=True)
    for processes, (x, weight) in zip(shares.mesh.shape, placed, strict=True):
        if x == Shard(0):
            splits.append(_BY_ROWS)
        elif x == Shard(1):
            splits.append(_BY_TIME)
        elif (x == Shard(2) or weight == Shard(0)) and has_heads and heads % processes == 0:
            splits.append(_BY_HEADS)
            heads //= processes
        else:
            splits.append(_WHOLE)
    return splits
