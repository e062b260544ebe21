"""An exact causal convolution, one position at a time, at O(log² K) amortised cost a step.

This is the tiling of Flash Inference (arXiv 2410.12982) and FutureFill (arXiv 2410.03766): after
step i, with U the largest power of two that divides i, one FFT adds the last U inputs' share to the
next U outputs. Here the tiles are a stack that merges like the digits of a binary counter, and no
tensor is ever changed in place. So an old stream stays valid, branches share memory, and autograd
differentiates through steps.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.checks import check_choice, check_tensor
from lswm_kernels._core.lengths import checked_lengths, upload
from lswm_kernels._core.tensors import widened, without_autocast
from lswm_kernels.conv import backends
from lswm_kernels.conv.functional import check_taps, fft_conv
from lswm_kernels.conv.reference import for_each_channel

# The smallest tile. Within it, adding each input's share directly is cheaper than a transform.
CHUNK = 32


class Tile(NamedTuple):
    """U consecutive inputs, and what they and all before them add to the next U outputs."""

    inputs: Tensor  # [B, H, U]
    share: Tensor  # [B, H, U]


class Stream(NamedTuple):
    """One convolution part-way through a sequence. All of it is in fp32, or all in fp64."""

    taps: Tensor  # [G, K]
    chunk_taps: Tensor  # [CHUNK, 1, H, 1]: the first taps, with the skip added to tap 0
    # Oldest first, each at most half as long as the one before. The first spans the whole kernel,
    # so nothing older matters.
    tiles: tuple[Tile, ...]
    chunk: tuple[Tensor, ...]  # the inputs since the last tile, each [B, H, 1]
    due: Tensor  # [CHUNK − len(chunk), B, H, 1]: the chunk's remaining outputs, so far
    skip: Tensor | None = None  # [H] or [G]

    @classmethod
    def after(
        cls,
        z: Tensor,
        lengths: Tensor | None,
        taps: Tensor,
        skip: Tensor | None,
        backend: str | None,
    ) -> "Stream":
        """The stream that follows z [B, H, L], whose rows end at `lengths`."""
        span, channels = span_of(taps), z.shape[1]
        history = _last_positions(z, lengths, span)
        share = future_share(history, taps, backend)
        first = for_each_channel(pad(taps[:, :CHUNK], (0, CHUNK)), channels)
        if skip is not None:
            first = first + pad(for_each_channel(skip, channels)[:, None], (0, first.shape[1] - 1))
        tiles = (Tile(history, share),)
        return cls(taps, _by_position(first[None]), tiles, (), _by_position(share), skip)

    @property
    def batch_size(self) -> int:
        return self.due.shape[1]

    def extend(
        self, z: Tensor, lengths: Tensor | None, backend: str | None
    ) -> tuple[Tensor, "Stream"]:
        """The outputs for the next inputs z [B, H, L], and the stream after each row's length."""
        count, span = z.shape[2], self.tiles[0].inputs.shape[2]
        if lengths is None and count == 1:
            return self._step(z, backend)
        # A few steps cost less than transforming the whole history again.
        if lengths is None and count <= max(8, span // 32):
            stream, outputs = self, [z[..., :0]]
            for position in range(count):
                y, stream = stream._step(z[..., position : position + 1], backend)
                outputs.append(y)
            return torch.cat(outputs, 2), stream
        past = torch.cat([*(tile.inputs for tile in self.tiles), *self.chunk], 2)
        rows = torch.cat([past[..., -span:], z], 2)
        with without_autocast(rows):
            y = fft_conv(rows, self.taps, self.skip, backend=backend)[..., span:]
        ends = None if lengths is None else lengths + span
        return y, Stream.after(rows, ends, self.taps, self.skip, backend)

    def select(self, rows: Tensor | Sequence[int]) -> "Stream":
        """These rows of the batch, given as indices or as a mask."""
        if not isinstance(rows, Tensor):  # on the CPU, where a wrong index raises at once
            rows = torch.tensor(rows, dtype=None if len(rows) else torch.int64, device="cpu")
        if rows.ndim != 1:
            raise ValueError(f"rows must be one-dimensional, got shape {list(rows.shape)}")
        rows = upload(torch.arange(self.batch_size, device=rows.device)[rows], self.due.device)
        return self._replace(
            tiles=tuple(Tile(tile.inputs[rows], tile.share[rows]) for tile in self.tiles),
            chunk=tuple(z[rows] for z in self.chunk),
            due=self.due[:, rows],
        )

    def _step(self, z: Tensor, backend: str | None) -> tuple[Tensor, "Stream"]:
        taps, chunk_taps, tiles, chunk, due, skip = self
        due = torch.addcmul(due, chunk_taps[: CHUNK - len(chunk)], z)
        chunk = (*chunk, z.clone())  # the caller may reuse its buffer
        if len(chunk) < CHUNK:
            return due[0], Stream(taps, chunk_taps, tiles, chunk, due[1:], skip)
        tiles = self._tiles_with(torch.stack(chunk).transpose(0, 3)[0], backend)
        return due[0], Stream(taps, chunk_taps, tiles, (), _by_position(tiles[-1].share), skip)

    def _tiles_with(self, inputs: Tensor, backend: str | None) -> tuple[Tile, ...]:
        """The stack after a full chunk, which merges with the tiles that it carries into."""
        first, *rest = self.tiles
        merged, size = [inputs], CHUNK
        while rest and rest[-1].inputs.shape[2] == size:
            merged.insert(0, rest.pop().inputs)
            size *= 2
        inputs = torch.cat(merged, 2)
        share = future_share(inputs, self.taps, backend)
        if size == first.inputs.shape[2]:
            return (Tile(inputs, share),)
        # The new tile starts where the one before it ends, so it takes that share's second stretch.
        earlier = (rest[-1] if rest else first).share[..., size : 2 * size]
        return (first, *rest, Tile(inputs, share + earlier))


def span_of(taps: Tensor) -> int:
    """The largest tile: the first power of two that covers every delay of taps [G, K]."""
    return max(CHUNK, 1 << (taps.shape[1] - 2).bit_length())


def future_share(inputs: Tensor, taps: Tensor, backend: str | None) -> Tensor:
    """What U inputs [B, H, U] add to the U outputs that follow them."""
    size = inputs.shape[2]
    # Those outputs use delays 1 to 2U − 1. Moved back by U, that is a two-sided convolution.
    near = taps[:, 1:size]
    reverse_kernel = pad(near, (0, size - 1 - near.shape[1])).flip(1)
    with without_autocast(inputs):
        return fft_conv(
            inputs, taps[:, size : 2 * size], reverse_kernel=reverse_kernel, backend=backend
        )


def _last_positions(rows: Tensor, lengths: Tensor | None, count: int) -> Tensor:
    """[B, H, L] -> [B, H, count]: the end of each row, after zeros if the row is shorter."""
    if lengths is None:
        tail = rows[..., -count:]
        return widened(pad(tail, (count - tail.shape[2], 0)))
    places = lengths[:, None, None] + torch.arange(count, device=rows.device)
    return widened(pad(rows, (count, 0)).take_along_dim(places, 2))


def _by_position(rows: Tensor) -> Tensor:
    """[B, H, U] -> [CHUNK, B, H, 1]: the first chunk, with each position's values side by side."""
    return rows[None, ..., :CHUNK].transpose(0, 3).contiguous()


def gated(rows: Tensor, gate: Tensor | None) -> Tensor:
    return rows if gate is None else rows * gate


def without_padding(rows: Tensor, lengths: Tensor | None, time_axis: int) -> Tensor:
    """Three-dimensional `rows` [B, ...] with zeros from each row's length on."""
    if lengths is None:
        return rows
    live = torch.arange(rows.shape[time_axis], device=rows.device) < lengths[:, None]
    return rows.where(live.unsqueeze(3 - time_axis), 0)


torch.serialization.add_safe_globals([Stream, Tile])


class ConvStream:
    """A causal `fft_conv` that takes its input a piece at a time.

    A step costs O(log² K) on average, and together the pieces give what one call of `fft_conv` on
    the whole input would. A stream never changes: each method returns the next one, so an old one
    can be continued any number of times. Gradients flow through it, and `torch.load` accepts it.

    Args:
        kernel: [G, K], as for `fft_conv`. The stream keeps a copy, so after the kernel changes,
            start a new one.
        skip: [H] or [G], as for `fft_conv`.
        backend: Passed to `fft_conv`.
    """

    def __init__(
        self, kernel: Tensor, skip: Tensor | None = None, *, backend: str | None = None
    ) -> None:
        check_tensor("kernel", kernel, ("G", "K"))
        if skip is not None:
            check_tensor("skip", skip, ("H",))
        check_choice("backend", backend, backends.CHOICES)
        self._kernel = widened(kernel).clone()
        self._skip = None if skip is None else widened(skip).clone()
        self._backend = backend
        self._stream: Stream | None = None  # the first input sets B and H

    def prefill(
        self, u: Tensor, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, "ConvStream"]:
        """Takes the next L positions.

        Args:
            u: [B, H, L], for any L.
            lengths: [B]. Each row takes only this many positions, and its later outputs are 0.

        Returns:
            y, with u's shape and dtype, and the stream after each row's last position.
        """
        self._check("u", u, "L")
        ends = None if lengths is None else checked_lengths(lengths, len(u), u.shape[2], u.device)
        y, after = self._extended(without_padding(u, ends, 2), ends)
        return without_padding(y, ends, 2), after

    def step(self, u_t: Tensor) -> tuple[Tensor, "ConvStream"]:
        """Takes one position, u_t [B, H]. Returns the output there, and the next stream."""
        self._check("u_t", u_t)
        y, after = self._extended(u_t[..., None], None)
        return y[..., 0], after

    def select(self, rows: Tensor | Sequence[int]) -> "ConvStream":
        """The stream of these rows of the batch, as indices (repeats allowed) or as a mask."""
        return self if self._stream is None else self._at(self._stream.select(rows))

    def _check(self, name: str, u: Tensor, *time: str) -> None:
        sizes = ("B", "H") if self._stream is None else self._stream.due.shape[1:3]
        narrow = (torch.float32, torch.bfloat16, torch.float16)
        dtypes = (torch.float64,) if self._kernel.dtype == torch.float64 else narrow
        check_tensor(name, u, (*sizes, *time), dtypes)
        if self._stream is None or u.device != self._kernel.device:
            check_taps(u, self._kernel, self._skip, None, mixed=False)

    def _extended(self, u: Tensor, lengths: Tensor | None) -> tuple[Tensor, "ConvStream"]:
        if self._stream is not None:
            y, stream = self._stream.extend(widened(u), lengths, self._backend)
            return y.to(u.dtype), self._at(stream)
        with without_autocast(u):
            y = fft_conv(u, self._kernel, self._skip, backend=self._backend)
        return y, self._at(Stream.after(u, lengths, self._kernel, self._skip, self._backend))

    def _at(self, stream: Stream) -> "ConvStream":
        moved = copy.copy(self)
        moved._stream = stream
        return moved


torch.serialization.add_safe_globals([ConvStream])
