"""How DTensor may split the convolution's ops: by samples or by channels, with no communication."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from lswm_kernels._torch_compat import register_sharding

Split = dict[str, Placement]  # where each kind of tensor lies, along one dimension of the mesh
_KINDS = "rows", "kernel", "skip", "rows", "rows", "kernel"  # of the operands


def _splits(operands: tuple[Any, ...]) -> Iterator[Split]:
    yield {"rows": Replicate(), "kernel": Replicate(), "skip": Replicate(), "resets": Replicate()}
    yield {"rows": Shard(0), "kernel": Replicate(), "skip": Replicate(), "resets": Shard(0)}
    u, kernel, skip = operands[:3]
    channels, filters, ways = u.shape[1], kernel.shape[0], _ways_to_split_channels(operands)
    by_channel: Split = {
        "rows": Shard(1),
        "kernel": Shard(0),
        "skip": Shard(0),
        "resets": Replicate(),
    }
    if filters == channels or filters % ways == 0:  # each process then holds whole filters
        yield by_channel
    elif filters == 1:
        shared_skip = skip is None or skip.shape[0] == 1
        yield by_channel | {"kernel": Replicate(), "skip": Replicate() if shared_skip else Shard(0)}


def _ways_to_split_channels(operands: tuple[Any, ...]) -> int:
    """The product of the mesh's dimensions, but for those that split only samples, or nothing."""
    mesh, ways = operands[0].mesh, 1
    for dim in range(mesh.ndim):
        if any(
            x.placements[dim] not in (Replicate(), Shard(0) if kind == "rows" else None)
            for kind, x in zip(_KINDS, operands, strict=True)
            if x is not None
        ):
            ways *= mesh.size(dim)
    return ways


def _placed(split: Split, kinds: tuple[str, ...], tensors: tuple[Any, ...]) -> list[Placement]:
    return [split[kind] for kind, x in zip(kinds, tensors, strict=True) if x is not None]


def _forward(*arguments: Any) -> list[Any]:
    operands, resets = arguments[:6], arguments[8] if len(arguments) > 8 else None
    return [
        ([split["rows"]], _placed(split, (*_KINDS, "resets"), (*operands, resets)))
        for split in _splits(operands)
    ]


def _backward(*arguments: Any) -> list[Any]:
    operands, (dy, wanted, _, _, resets) = arguments[:6], arguments[6:11]

    def gradient(split: Split, kind: str, wants: bool) -> Placement:
        """Taps that are whole beside split rows get only this process's share of their sum."""
        if not wants or split["rows"] == Replicate():
            return Replicate()
        return Partial() if split[kind] == Replicate() else split[kind]

    return [
        (
            [gradient(split, kind, wants) for kind, wants in zip(_KINDS, wanted, strict=True)],
            _placed(split, (*_KINDS, "rows", "resets"), (*operands, dy, resets)),
        )
        for split in _splits(operands)
    ]


for _overload in ("default", "packed"):
    register_sharding(getattr(torch.ops.lswm_kernels.fft_conv, _overload))(_forward)
    register_sharding(getattr(torch.ops.lswm_kernels.fft_conv_backward, _overload))(_backward)
