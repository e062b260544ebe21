"""The convolution on DTensors. Each process runs its own samples, filters or stretch of time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from lswm_kernels._core.sharding import Shares
from lswm_kernels.conv.backends.contract import Call, empty_rows
from lswm_kernels.conv.functional import run
from lswm_kernels.conv.integrations.time_split import over_time


class Split(NamedTuple):
    """Where each kind of tensor lies, along one dimension of the mesh."""

    rows: Placement  # u, the gates and y
    kernels: Placement
    skip: Placement
    resets: Placement
    bias: Placement


_WHOLE = Split(Replicate(), Replicate(), Replicate(), Replicate(), Replicate())
_BY_SAMPLES = Split(Shard(0), Replicate(), Replicate(), Shard(0), Replicate())
_BY_TIME = _WHOLE._replace(rows=Shard(2))
_BY_FILTERS = Split(Shard(1), Shard(0), Shard(0), Replicate(), Shard(0))


def run_locally(call: Call, backend: str | None, channel_major: bool) -> Tensor:
    shares = Shares(*call[:6], call.resets, call.bias)
    rows, kernels, skip, resets, bias = zip(*_splits(shares, call), strict=True)

    def taps(tensor: Tensor | None, placements: tuple[Placement, ...]) -> Tensor:
        """Taps that are whole beside split rows get only this process's part of their gradient."""
        pairs = zip(placements, rows, strict=True)
        gradients = [Partial() if own == Replicate() != row else own for own, row in pairs]
        return shares.local(tensor, placements, gradients)

    share = Call(
        shares.local(call.u, rows),
        taps(call.kernel, kernels),
        taps(call.skip, skip),
        shares.local(call.pre_gate, rows),
        shares.local(call.post_gate, rows),
        taps(call.reverse_kernel, kernels),
        call.circular,
        shares.local(call.resets, resets),
        taps(call.bias, bias),
        call.activation,
    )
    weights = call.kernel, call.skip, call.reverse_kernel, call.bias
    if stretches := shares.stretches(call.u, 2, weights):
        y = over_time(stretches, **share._asdict(), backend=backend)
        y = y if channel_major else y.contiguous()
    else:
        y = run(share, backend, channel_major)
    return shares.whole(
        y, rows, empty_rows(torch.empty(call.u.shape, device="meta"), channel_major)
    )


def _splits(shares: Shares, call: Call) -> list[Split]:
    """Follows how u and the kernel lie. A split within a filter's channels is gathered."""
    splits, channels, filters = [], call.u.shape[1], call.kernel.shape[0]
    ways = 1  # in which earlier dimensions of the mesh split the channels
    placed = zip(shares.placements(call.u), shares.placements(call.kernel), strict=True)
    for processes, (u, kernel) in zip(shares.mesh.shape, placed, strict=True):
        split = _BY_SAMPLES if u == Shard(0) else _BY_TIME if u == Shard(2) else _WHOLE
        if split == _WHOLE and (u == Shard(1) or kernel == Shard(0)):
            if filters == channels or filters % (ways * processes) == 0:
                split, ways = _BY_FILTERS, ways * processes
            elif filters == 1:
                own_skips = call.skip is not None and len(call.skip) > 1
                split = _BY_FILTERS._replace(
                    kernels=Replicate(), skip=Shard(0) if own_skips else Replicate()
                )
        splits.append(split)
    return splits
