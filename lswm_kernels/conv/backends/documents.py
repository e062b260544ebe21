"""Packed documents, for the backends whose transforms in one launch all have the same size.

Each document gets a transform of its own, the least power of two that holds it. So documents share
no arithmetic, and together they cost less than twice their total length.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.backends.contract import Call, Gradients

SMALLEST_BUCKET = 64  # by default: the CUDA kernels have no smaller transform


class Bucket(NamedTuple):
    """The documents of more than size / 2 and up to `size` positions."""

    size: int
    documents: Tensor  # [count, 3], on the CPU: each one's sample, first position and end


def buckets(call: Call, smallest: int = SMALLEST_BUCKET) -> Iterator[tuple[Bucket, Call]]:
    """Each bucket, with the call cut down to the taps that fit its size."""
    assert call.resets is not None
    length = call.u.shape[2]
    starts = call.resets.to("cpu", copy=True)
    starts[:, 0] = True
    samples, begins = starts.nonzero().unbind(1)
    ends = (begins.roll(-1) - 1) % length + 1  # the next row's first document begins at 0
    _, log_sizes = torch.frexp((ends - begins - 1).clamp(min=smallest - 1).double())
    documents = torch.stack([samples, begins, ends], 1)
    for log_size in log_sizes.unique().tolist():
        size, reverse = 1 << log_size, call.reverse_kernel
        cut = call._replace(
            kernel=call.kernel[:, :size],
            reverse_kernel=None if reverse is None else reverse[:, : size - 1],
            resets=None,
        )
        yield Bucket(size, documents[log_sizes == log_size]), cut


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
        samples, begins, ends = bucket.documents.unbind(1)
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
