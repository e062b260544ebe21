"""How the convolution layers read what earlier releases stored. `constants` gives the rule.

0.1     Version 1 in `_metadata`. Squash's threshold is not stored, and its default was 0.001.
0.2     Version 2. The layer's `_extra_state` is the threshold.
Today   Version 3. Each kernel has the buffer `squash`.
"""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lswm_kernels._core.constants import Entries, constant, keep_stored_paths
from lswm_kernels.conv.stream import ConvStream, Stream, Tile

if TYPE_CHECKING:
    from lswm_kernels.conv.layers.butterfly import LearnedTransform
    from lswm_kernels.conv.layers.squash import Squashes

VERSION = 3
_SQUASH_OF_RELEASE_0_1 = 0.001
EARLIER_SETTINGS = f"Release 0.1 had squash={_SQUASH_OF_RELEASE_0_1} unless it was given another."


def migrate_layer(
    kernels: Mapping[str, "Squashes"],
    squash_given: bool,
    entries: Entries,
    metadata: dict[str, Any],
) -> None:
    """`kernels` are the layer's, by name. `squash_given` says that the user chose its threshold."""
    version, of_release_0_2 = metadata.get("version"), entries.pop("_extra_state", None)
    has_no_threshold = not any(f"{name}.squash" in entries for name in kernels)
    for name, kernel in kernels.items():
        weights = [value for key, value in entries.items() if key.startswith(f"{name}.")]
        if of_release_0_2 is not None:
            squash = of_release_0_2
        elif not (has_no_threshold and weights):
            continue
        elif squash_given and version != VERSION:  # the user supplies what 0.1 did not store
            kernel.read_squash()
            squash = constant(kernel.options.squash)
        elif version == 1:
            squash = constant(_SQUASH_OF_RELEASE_0_1)
        else:
            continue
        # With `assign=True` the entry becomes the buffer, which must lie with the weights.
        like = weights[0] if weights else kernel.squash
        device = squash.device if like.is_meta else like.device
        entries[f"{name}.squash"] = squash.to(device, like.dtype, copy=True)
    if squash_given:
        name, kernel = next(iter(kernels.items()))
        _warn_if_replaced(kernel.options.squash, entries.get(f"{name}.squash"))


def _warn_if_replaced(own: float, stored: Tensor | None) -> None:
    if stored is None or stored.is_meta:
        return
    precision = torch.finfo(torch.bfloat16).eps  # the checkpoint may have been cast
    if not math.isclose(squash := stored.item(), own, rel_tol=precision):
        message = f"the checkpoint ran with squash={squash:g}, which replaces this layer's {own}"
        warnings.warn(message, stacklevel=2)


def unpickled_layer(state: dict[str, Any]) -> None:
    state.pop("options", None)  # only the kernels keep them now
    state.setdefault("squash_given", True)
    if "head_dim" not in state:  # a `LongConv`, which in release 0.1 had one channel
        state.setdefault("channels", 1)


def unpickled_kernel(kernel: "Squashes") -> None:
    if not hasattr(kernel, "squash"):
        kernel._register_constants(like=next(kernel.parameters()))


def unpickled_transform(transform: "LearnedTransform") -> None:
    from lswm_kernels.conv.layers.butterfly import Offsets

    if isinstance(transform.offsets, nn.ParameterList):  # release 0.1
        transform.offsets = Offsets(list(transform.offsets))


def unpickled_cache(state: dict[str, Any]) -> None:
    if "origin" not in state:
        state.update(origin=None, rate=1.0, streams=tuple(map(_stream_of_0_1, state["streams"])))
    elif state["origin"] is not None:  # release 0.2 stored its weights' addresses
        state["origin"] = state["origin"]._replace(stamps=())


def _stream_of_0_1(stream: Stream) -> Stream:
    """Release 0.1 laid out H3's channels as [head_dim, head_dim, heads], with the heads innermost.

    Its streams had no `skip` field, but their first chunk tap is the kernel's tap 0 plus the skip.
    """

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


def keep_paths_of_moved_classes() -> None:
    from lswm_kernels.conv.layers.cache import ConvCache, Origin

    keep_stored_paths(
        {
            "lswm_kernels.conv.layers.generation.Stream": Stream,  # 0.1
            "lswm_kernels.conv.layers.generation.Tile": Tile,  # 0.1
            "lswm_kernels.conv.layers.generation.ConvCache": ConvCache,
            "lswm_kernels.conv.layers.generation.Origin": Origin,
            "lswm_kernels.conv.generation.ConvStream": ConvStream,
        }
    )
