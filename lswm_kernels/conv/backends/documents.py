"""Packed documents, for the backends whose transforms in one launch all have the same size.

Each document gets a transform of its own, the least power of two that holds it. So documents share
no arithmetic, and together they cost less than twice their total length.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lswm_kernels._core.lengths import refuse_capture, upload
from lswm_kernels.conv.backends.contract import Call, Gradients

SMALLEST_BUCKET = 64  # by default: the CUDA kernels have no smaller transform


class Bucket(NamedTuple):
    """The documents of more than size / 2 and up to `size` positions."""

    size: int
    documents: np.ndarray  # [count, 3]: each one's sample, first position and end


def buckets(call: Call, smallest: int = SMALLEST_BUCKET) -> Iterator[tuple[Bucket, Call]]:
    """Each bucket, with the call cut down to the taps that fit its size."""
    assert call.resets is not None
    refuse_capture_of_resets(call.u.device)
    for bucket in _sorted(call.resets.cpu(), smallest):
        size, reverse = bucket.size, call.reverse_kernel
        cut = call._replace(
            kernel=call.kernel[:, :size],
            reverse_kernel=None if reverse is None else reverse[:, : size - 1],
            resets=None,
        )
        yield bucket, cut


def refuse_capture_of_resets(device: torch.device) -> None:
    refuse_capture(
        device,
        "the host reads `resets`, so every replay would use the same documents. The "
        '"cuda" backend reads resets that are on the GPU there, in rows of up to 16,384. Or use '
        'torch.compile(mode="reduce-overhead"), which captures all the rest',
    )


def _sorted(resets: Tensor, smallest: int) -> tuple[Bucket, ...]:
    """Every layer of a model has the same `resets`, in both directions, so they share one sort."""
    return _sorted_once(resets.contiguous().numpy().tobytes(), resets.shape[1], smallest)


@functools.lru_cache(maxsize=4)
def _sorted_once(resets: bytes, length: int, smallest: int) -> tuple[Bucket, ...]:
    starts = np.frombuffer(resets, np.uint8).reshape(-1, length) != 0
    starts[:, 0] = True
    samples, begins = starts.nonzero()
    ends = (np.roll(begins, -1) - 1) % length + 1  # the next row's first document begins at 0
    _, log_sizes = np.frexp(np.maximum(ends - begins, smallest) - 1)
    table = np.stack([samples, begins, ends], 1)
    return tuple(Bucket(1 << int(log), table[log_sizes == log]) for log in np.unique(log_sizes))


def buckets_with_gradients(
    call: Call, gradients: Gradients, smallest: int = SMALLEST_BUCKET
) -> Iterator[tuple[Bucket, Call, Gradients]]:
    """The same, with scratch for each bucket's share of the taps' gradients, which it then sums."""
    totals = {
        name: total.zero_()
        for name in ("kernel", "skip", "reverse_kernel", "bias")
        if (total := getattr(gradients, name)) is not None
    }
    for bucket, cut in buckets(call, smallest):
        shares = {name: total.new_empty(getattr(cut, name).shape) for name, total in totals.items()}
        yield bucket, cut, gradients._replace(**shares)
        # Beyond the longest document a share is only rounding error, where the truth is 0.
        longest = int((bucket.documents[:, 2] - bucket.documents[:, 1]).max())
        used = {"kernel": longest, "reverse_kernel": longest - 1, "skip": None, "bias": None}
        for name, total in totals.items():
            total[..., : used[name]].add_(shares[name][..., : used[name]])


class Unpacked:
    """A bucket's documents as samples of their own, [documents, H, size], padded with zeros."""

    def __init__(self, bucket: Bucket, u: Tensor) -> None:
        samples, begins, ends = torch.from_numpy(bucket.documents).unbind(1)
        inside = torch.arange(bucket.size, device="cpu") < (ends - begins)[:, None]
        document, offset = inside.nonzero().unbind(1)
        places = torch.stack([document, offset, samples[document], begins[document] + offset])
        document, offset, sample, position = upload(places, u.device)
        self.apart, self.packed = (document, slice(None), offset), (sample, slice(None), position)
        self.zeros = functools.partial(u.new_zeros, len(samples), u.shape[1], bucket.size)

    def gather(self, rows: Tensor) -> Tensor:
        unpacked = self.zeros()
        unpacked[self.apart] = rows[self.packed]
        return unpacked

    def scatter(self, unpacked: Tensor, rows: Tensor) -> None:
        rows[self.packed] = unpacked[self.apart]

    def of_call(self, call: Call) -> Call:
        rows = {name: self.gather(tensor) for name, tensor in named_rows(call).items()}
        return call._replace(**rows)  # type: ignore[arg-type]


def named_rows(record: Call | Gradients) -> dict[str, Tensor]:
    named = {"u": record.u, "pre_gate": record.pre_gate, "post_gate": record.post_gate}
    return {name: rows for name, rows in named.items() if rows is not None}
