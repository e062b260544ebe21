"""The state of a convolution's slots, and how plain torch advances it.

The tiling is that of `conv.stream`: at position t, with U the largest power of two that divides t,
a tile adds the last U inputs' share to the next U outputs. Here it works in place, on one ring for
each channel. Before a slot's position the ring holds the inputs of this lap, and from there on what
is already due to later outputs. A tile that is the first to reach its places overwrites them, so
nothing ever has to be cleared.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels.conv.decoder.filters import Filters
from lswm_kernels.conv.functional import fft_conv
from lswm_kernels.conv.stream import CHUNK, future_share


class Rings(NamedTuple):
    """All contiguous, and but for the positions in fp32 or fp64."""

    positions: Tensor  # [slots] int64: how many inputs each slot has taken
    # [slots, CHUNK, H]. A step touches only this, which stands in for the ring's current chunk.
    chunk: Tensor
    ring: Tensor  # [slots, H, span]

    def filled(self, t: int) -> int:
        """How many places of a ring are in use at position t."""
        return 0 if t < CHUNK else min(1 << t.bit_length(), self.ring.shape[2])

    def places(self, slot: int, t: int, count: int) -> Tensor:
        """[H, count]: a slot's ring, from position t on."""
        return self.ring[slot].narrow(1, t % self.ring.shape[2], count)

    def store_chunk(self, slot: int, t: int) -> None:
        """Copies the chunk that holds position t to the ring."""
        self.places(slot, t - t % CHUNK, CHUNK).copy_(self.chunk[slot].T)

    def load_chunk(self, slot: int, t: int) -> None:
        self.chunk[slot] = self.places(slot, t - t % CHUNK, CHUNK).T


def step(
    z: Tensor, active: Tensor | None, rings: Rings, filters: Filters, backend: str | None
) -> Tensor:
    """The outputs for z [slots, H]. Those of slots that stand still may be anything."""
    (positions, chunk, _), (first_taps, taps, _) = rings, filters
    if active is None:
        active = torch.ones_like(positions, dtype=torch.bool)
    delays = (positions % CHUNK)[:, None] - torch.arange(CHUNK, device=z.device)
    now = (delays == 0)[..., None]
    due = chunk.where(now, 0).sum(1)
    chunk.copy_(z[:, None].where(now & active[:, None, None], chunk))
    y = due + (chunk * first_taps[delays.clamp(min=0)]).where(delays[..., None] >= 0, 0).sum(1)
    positions += active
    reached = positions.where(active, 0)
    # A CUDA graph is captured on a side stream, and warmed up on one, to plan the same FFTs.
    if z.is_cuda and torch.cuda.current_stream(z.device) != torch.cuda.default_stream(z.device):
        _add_tiles_blindly(rings, reached, taps, backend)
        return y
    ends = {slot: t for slot, t in enumerate(reached.tolist()) if t and t % CHUNK == 0}
    for slot, t in ends.items():
        rings.store_chunk(slot, t - 1)
    _add_tiles(rings, ends, taps, backend)
    for slot, t in ends.items():
        rings.load_chunk(slot, t)
    return y


def _add_tiles(rings: Rings, ends: dict[int, int], taps: Tensor, backend: str | None) -> None:
    """Runs the tile of each slot that has just reached a multiple of CHUNK."""
    span = rings.ring.shape[2]
    by_size = defaultdict(list)
    for slot, t in ends.items():
        by_size[min(t & -t, span)].append((slot, t))
    for size, group in by_size.items():
        inputs = torch.stack([rings.places(slot, t - size, size) for slot, t in group])
        for (slot, t), share in zip(group, future_share(inputs, taps, backend), strict=True):
            due = rings.places(slot, t, size)
            due.copy_(share) if size in (t, span) else due.add_(share)


def _add_tiles_blindly(rings: Rings, reached: Tensor, taps: Tensor, backend: str | None) -> None:
    """For a CUDA graph, whose host cannot read the positions: a whole ring's transform, masked."""
    _, chunk, ring = rings
    span, t = ring.shape[2], reached[:, None, None]
    place, end = torch.arange(span, device=t.device), (t - 1) % span + 1
    is_due, size, start = (t > 0) & (t % CHUNK == 0), (t & -t).clamp(max=span), end % span

    def between(first: Tensor, last: Tensor) -> Tensor:
        return is_due & (first <= place) & (place < last)

    ring.copy_(chunk.mT.tile(span // CHUNK).where(between(end - CHUNK, end), ring))
    inputs = pad(ring.where(between(end - size, end), 0), (0, span))
    this_lap, next_lap = fft_conv(inputs, taps, backend=backend).chunk(2, 2)
    due = next_lap.where(start == 0, this_lap + ring.where(size != t, 0))
    ring.copy_(due.where(between(start, start + size), ring))
    chunk.copy_(ring.take_along_dim((start + place[:CHUNK]) % span, 2).mT.where(is_due, chunk))


def prefill(
    z: Tensor,
    slots: list[int],
    lengths: list[int],
    rings: Rings,
    taps: Tensor,
    skip: Tensor | None,
    backend: str | None,
) -> Tensor:
    """The outputs for z [n, H, L]. It leaves each ring as steps would have.

    A row is cut into aligned pieces. The tiles inside such a piece reach nothing outside it, so one
    convolution stands for them all. Pieces of one size go together, whatever their positions.
    """
    span, y = rings.ring.shape[2], z.new_zeros(z.shape)
    positions = rings.positions.tolist()
    done = {row: 0 for row, length in enumerate(lengths) if length}
    for row in done:
        rings.store_chunk(slots[row], positions[slots[row]])
    while done:
        counts = {
            row: _piece(positions[slots[row]], lengths[row] - first, span)
            for row, first in done.items()
        }
        size = max(CHUNK, *counts.values())
        group = [row for row, count in counts.items() if max(count, CHUNK) == size]
        windows = []
        for row in group:
            slot, first, count = slots[row], done[row], counts[row]
            t, inputs = positions[slot], z[row, :, first : first + count]
            places = rings.places(slot, t, min(count, span))
            if t:
                y[row, :, first : first + places.shape[1]] = places
            places.copy_(inputs[:, -span:])
            if count < CHUNK:  # with the chunk's earlier inputs, which no tile has covered
                held = t % CHUNK + count
                inputs = pad(rings.places(slot, t - t % CHUNK, held), (0, CHUNK - held))
            windows.append(inputs)
        outputs = fft_conv(torch.stack(windows), taps, skip, backend=backend)
        for row, output in zip(group, outputs, strict=True):
            slot, first, count = slots[row], done[row], counts[row]
            y[row, :, first : first + count] += output.narrow(1, positions[slot] % CHUNK, count)
            positions[slot] += count
            done[row] += count
        ends = {slots[row]: positions[slots[row]] for row in group}
        _add_tiles(rings, {slot: t for slot, t in ends.items() if t % CHUNK == 0}, taps, backend)
        for row in group:
            if done[row] == lengths[row]:
                del done[row]
                rings.load_chunk(slots[row], positions[slots[row]])
                rings.positions[slots[row]].fill_(positions[slots[row]])
    return y


def _piece(t: int, left: int, span: int) -> int:
    """How many of the `left` inputs from position t on make the next piece."""
    if t % CHUNK or left < CHUNK:
        return min(left, CHUNK - t % CHUNK)
    if t % span == 0 and left >= span:
        return left - left % span
    largest = 1 << (left.bit_length() - 1)
    return min(largest, t & -t) if t else largest
