"""`ConvCache`, which a layer's `prefill` and `step` return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.conv import migrations
from lswm_kernels.conv.layers.origin import Origin
from lswm_kernels.conv.stream import Stream, Tile  # noqa: F401 - release 0.1 pickled them from here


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

    def __getstate__(self) -> dict[str, Any]:
        """Without the stamps, whose addresses mean nothing to another process."""
        return vars(self) | {"origin": self.origin and self.origin._replace(stamps=(), sample=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.unpickled_cache(state)
        vars(self).update(state)


# Release 0.2 stored `Origin` under this module's name.
torch.serialization.add_safe_globals([ConvCache, Origin, (Origin, f"{__name__}.Origin")])
