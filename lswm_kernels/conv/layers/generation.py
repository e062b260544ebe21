"""`ConvCache`, and how a layer tells whether a cache is its own."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lswm_kernels._torch_compat import needs_dispatcher, write_count
from lswm_kernels.conv.stream import Stream, Tile

FOREIGN_CACHE = (
    "cache was made with other weights: it comes from another layer, or this layer's weights have "
    "changed since. Each layer needs its own cache, and a new prefill after any change."
)


class _OptimizerSteps:
    """Notices optimisers' steps, because the fused ones change weights without counting writes."""

    def __init__(self) -> None:
        self.stepped, self.count = False, 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.stepped = True  # counting here would make a compiled optimiser compile again

    def stamp(self) -> int:
        """It changes when any optimiser has stepped since the last call."""
        if self.stepped:
            self.stepped, self.count = False, self.count + 1
        return self.count


_optimizer_steps = functools.cache(_OptimizerSteps)  # only a program that generates gets the hook


class Origin(NamedTuple):
    """What made a cache: a layer's weights, and the options that turn those into taps."""

    options: tuple[Any, ...]
    checksums: tuple[Tensor, ...]
    # The optimisers' steps, and each weight's address and count of writes. While these stand, the
    # checksums are taken to hold.
    stamps: tuple[Any, ...]

    @staticmethod
    def checked(
        earlier: "Origin | None", options: tuple[Any, ...], weights: list[Tensor]
    ) -> "Origin | None":
        """The origin of these weights. It raises if that differs from `earlier`."""
        if earlier is not None and earlier.options != options:
            raise ValueError(FOREIGN_CACHE)
        if needs_dispatcher(weights):  # offloaded, sharded or traced: there are no values to read
            return earlier
        stamps = _optimizer_steps().stamp(), *[(x.data_ptr(), write_count(x)) for x in weights]
        if earlier is not None and earlier.stamps == stamps:
            return earlier
        checksums = tuple(map(_checksum, weights))
        if earlier is not None and not _all_equal(earlier.checksums, checksums):
            raise ValueError(FOREIGN_CACHE)
        return Origin(options, checksums, stamps)


def _checksum(weight: Tensor) -> Tensor:
    """Each row's and each column's sum, with the bits read as integers: exact on any device."""
    matrix = torch.atleast_2d(weight.detach()).flatten(1).contiguous()
    words = matrix.view(torch.int16 if weight.element_size() > 1 else torch.int8).int()
    return torch.cat([words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)])


def _all_equal(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(torch.equal(a.to(b.device), b) for a, b in pairs)


class ConvCache:
    """Where a layer stands in a batch of sequences. `prefill` and `step` return one.

    A cache never changes, so it can be continued any number of times. Only a layer with the weights
    that made it takes it. `torch.save` stores it and `torch.load` accepts it.
    """

    def __init__(self, streams: tuple[Stream, ...], origin: Origin | None, rate: float) -> None:
        self.streams = streams  # one for each of the layer's convolutions
        self.origin = origin
        self.rate = rate

    @property
    def batch_size(self) -> int:
        return self.streams[0].batch_size

    def select(self, rows: Tensor | Sequence[int]) -> "ConvCache":
        """The cache of these rows of the batch, given as indices (repeats allowed) or as a mask."""
        return ConvCache(
            tuple(stream.select(rows) for stream in self.streams), self.origin, self.rate
        )

    def __repr__(self) -> str:
        return f"ConvCache(batch_size={self.batch_size})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin, streams = state.get("origin"), state["streams"]
        self.origin = origin and origin._replace(stamps=())  # addresses mean nothing by now
        self.rate = state.get("rate", 1.0)
        self.streams = streams if "origin" in state else tuple(map(_from_release_0_1, streams))


def _from_release_0_1(stream: Stream) -> Stream:
    """Those kept no skip of their own, and had a head's channels as [head_dim, head_dim, heads]."""

    def by_head(rows: Tensor, first: int) -> Tensor:
        return rows.movedim(-2, first).flatten(first, -2)

    chunk_taps = stream.chunk_taps.expand(-1, 1, *stream.due.shape[2:])
    return Stream(
        taps=stream.taps,
        chunk_taps=by_head(chunk_taps, 2),
        tiles=tuple(Tile(by_head(tile.inputs, 1), by_head(tile.share, 1)) for tile in stream.tiles),
        chunk=tuple(by_head(z, 1) for z in stream.chunk),
        due=by_head(stream.due, 2),
        skip=stream.chunk_taps[0].flatten() - stream.taps[:, 0],
    )


# Release 0.1 stored streams and tiles under this module's name.
torch.serialization.add_safe_globals(
    [ConvCache, Origin, (Stream, f"{__name__}.Stream"), (Tile, f"{__name__}.Tile")]
)
