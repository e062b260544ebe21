"""Launches csrc/cuda/conv/packed: documents that the device sorts, in rows that fit the chip.

All that the host does follows from shapes, so it never waits, and a CUDA graph can replay it.
"""

import functools
from collections.abc import Iterator
from ctypes import c_int32
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda import kernels, trial
from lswm_kernels.conv.backends.cuda.arguments import (
    BackwardRows,
    ChannelTaps,
    Gated,
    Output,
    TapRows,
    Taps,
    Windows,
)
from lswm_kernels.conv.backends.cuda.kernels import (
    ON_CHIP_LOG_SIZES,
    Activation,
    Framing,
    RowFormat,
    Transform,
)
from lswm_kernels.conv.backends.cuda.plan import SCRATCH_PER_MULTIPROCESSOR, Choice
from lswm_kernels.conv.backends.cuda.schedule import groups
from lswm_kernels.runtime import ceil_div, cuda
from lswm_kernels.runtime.devices import GpuLimits

MAX_LENGTH = 2 ** ON_CHIP_LOG_SIZES[-1]
MOST_PARTS = 128  # one thread sums their shares of a tap
SORT = kernels.specialised("packed/sort", {}, 512, 3 * 512 * 4)
GATHER = kernels.specialised("packed/gather", {}, 128)


class Bucket(NamedTuple):
    first_document: int = 0
    teams: int = 0
    parts: int = 0
    first_share: int = 0


class Buckets(NamedTuple):
    used: int
    at: tuple[Bucket, Bucket, Bucket, Bucket, Bucket, Bucket, Bucket, Bucket, Bucket]


class ForwardOperands(NamedTuple):
    taps: ChannelTaps
    census: Tensor
    spectra: Tensor
    z: Gated
    output: Output
    channels: int


class BackwardOperands(NamedTuple):
    taps: ChannelTaps
    census: Tensor
    spectra: Tensor | None
    parking: Tensor | None
    rows: BackwardRows
    shares: Tensor | None
    bias_sums: Tensor | None
    bias_stride: int
    channels: int


class Variant(NamedTuple):
    """On a given GPU, this decides every kernel that one direction of a call launches."""

    backward: bool
    log_size: int  # of the largest bucket
    dtype: torch.dtype
    activation: Activation

    def cases(self, draw: trial.Draw) -> list[trial.Case]:
        """The self-test's. Every bucket has two documents or more."""
        length = (1 << self.log_size) - 1
        halving = [length - (length >> shift) for shift in range(1, self.log_size)]
        shape = 4, 10 if self.log_size < 12 else 2, length
        call, dy = draw(
            shape, shape[1] // 2, length, length - 1, self.dtype, self.activation, own_skips=True
        )
        call = call._replace(resets=trial.resets_at(length, [], halving, [1], halving))
        return [trial.Case("documents", call, dy if self.backward else None)]

    def lay(self, name: str, rows: Tensor) -> Tensor:
        return rows


class Plan(NamedTuple):
    """Sizes count floats, for one group of channels."""

    buckets: Buckets
    kernels: tuple[cuda.Kernel, ...]
    documents: int  # that the table has room for
    group_channels: int
    spectra: int
    shares: int
    bias_stride: int
    parks_in_memory: bool


def takes(samples: int, length: int) -> bool:
    return length <= MAX_LENGTH and samples * length < 2**31


def forward(call: Call, z: Gated, output: Output, choice: Choice) -> None:
    plan, table, census = _sort(call, choice, backward=False)
    taps, spectra = ChannelTaps.of(call), table.new_empty(plan.spectra, dtype=torch.float32)
    for channels in groups(call.u.shape[1], plan.group_channels):
        operands = ForwardOperands(taps, census, spectra, z, output, len(channels))
        for kernel, blocks, windows, bucket in _launches(plan, table, channels):
            cuda.launch(kernel, table.device, blocks, operands, windows, c_int32(bucket.parts))


def backward(call: Call, rows: BackwardRows, gradients: Gradients, choice: Choice) -> None:
    plan, table, census = _sort(call, choice, backward=True)
    taps, all_channels = ChannelTaps.of(call), call.u.shape[1]

    def scratch(wanted: bool, *shape: int) -> Tensor | None:
        return table.new_empty(shape, dtype=torch.float32) if wanted else None

    spectra = scratch(gradients.needs_f or call.activation is not None, plan.spectra)
    parking = scratch(gradients.needs_df and plan.parks_in_memory, plan.spectra)
    shares = scratch(gradients.needs_df, plan.shares)
    totals = gradients.kernel, gradients.reverse_kernel, gradients.skip
    by_channel = [  # the kernels treat each channel as a filter
        x if x is None or len(x) == all_channels else scratch(True, all_channels, *x.shape[1:])
        for x in totals
    ]
    for channels in groups(all_channels, plan.group_channels):
        count, own, bias_sums = len(channels), slice(channels.start, channels.stop), None
        if gradients.bias is not None:
            padded = ceil_div(count, teams := plan.buckets.at[0].teams) * teams
            bias_sums = gradients.bias.new_zeros(padded, plan.bias_stride)
        operands = BackwardOperands(
            taps, census, spectra, parking, rows, shares, bias_sums, plan.bias_stride, count
        )
        for kernel, blocks, windows, bucket in _launches(plan, table, channels):
            parts = c_int32(bucket.parts)
            cuda.launch(kernel, table.device, blocks, operands, windows, parts, bucket.first_share)
        if shares is not None:
            whole = count == all_channels
            to = Taps._make(TapRows.of(x if x is None or whole else x[own]) for x in by_channel)
            across = ceil_div(to.reverse.length + max(to.kernel.length, 1), GATHER.threads)
            parameters = shares, plan.buckets, census, to, c_int32(across)
            cuda.launch(GATHER, table.device, count * across, *parameters)
        if bias_sums is not None and gradients.bias is not None:
            torch.sum(bias_sums[:count], 1, out=gradients.bias[own])
    for total, summed in zip(totals, by_channel, strict=True):
        if total is not None and summed is not None and summed is not total:
            torch.sum(summed.unflatten(0, (len(total), -1)), 1, out=total)


def _sort(call: Call, choice: Choice, backward: bool) -> tuple[Plan, Tensor, Tensor]:
    """A plan whose kernels have passed their self-test, the documents, and each bucket's census."""
    assert call.resets is not None
    u, (samples, length) = call.u, call.resets.shape
    log_size = max((length - 1).bit_length(), ON_CHIP_LOG_SIZES[0])
    variant = Variant(backward, log_size, u.dtype, Activation.of(call))
    trial.require(u.device, variant)
    plan = _plan(variant, u.shape, choice.limits(u.device))
    resets = upload(call.resets, u.device)
    if not resets.is_contiguous() or resets.data_ptr() % 16:
        resets = resets.clone(memory_format=torch.contiguous_format)
    table = u.new_empty((plan.documents, 4), dtype=torch.int32)
    census = table.new_empty((plan.buckets.used, 2))
    sizes = c_int32(length), c_int32(samples * length)
    cuda.launch(SORT, u.device, plan.buckets.used, resets, *sizes, plan.buckets, table, census)
    return plan, table, census


def _launches(
    plan: Plan, table: Tensor, channels: range
) -> Iterator[tuple[cuda.Kernel, int, Windows, Bucket]]:
    for kernel, bucket in zip(plan.kernels, plan.buckets.at, strict=False):
        blocks = ceil_div(len(channels), bucket.teams) * bucket.parts
        yield (
            kernel,
            blocks,
            Windows(1, 0, 0, channels.start, bucket.first_document, 1, table),
            bucket,
        )


@functools.lru_cache(maxsize=1024)
def _plan(variant: Variant, shape: torch.Size, limits: GpuLimits) -> Plan:
    """With the largest groups of channels whose scratch is within bounds."""
    samples, channels, length = shape
    budget, count = limits.multiprocessors * SCRATCH_PER_MULTIPROCESSOR // 4, 1
    while True:
        plan = _plan_for(variant, samples, ceil_div(channels, count), length, limits)
        floats = plan.spectra * (1 + plan.parks_in_memory) + plan.shares * variant.backward
        if floats <= budget or plan.group_channels == 1:
            return plan
        count += ceil_div(count, 4)


def _plan_for(
    variant: Variant, samples: int, channels: int, length: int, limits: GpuLimits
) -> Plan:
    name = "packed/backward" if variant.backward else "packed/forward"
    rows = RowFormat(variant.dtype, Framing.DOCUMENT, activation=variant.activation)
    buckets, launched = [Bucket()] * len(ON_CHIP_LOG_SIZES), []
    documents = spectra = shares = bias_stride = 0
    for index, log_size in enumerate(range(ON_CHIP_LOG_SIZES[0], variant.log_size + 1)):
        transform = Transform(log_size, log_size)
        most = samples * (length // (2 ** (log_size - 1) + 1) if index else length)
        filter_blocks = ceil_div(channels, transform.teams)
        wave = limits.multiprocessors * transform.resident_blocks(variant.backward, limits)
        parts = min(ceil_div(2 * wave, filter_blocks), most, MOST_PARTS)
        if variant.backward and transform.sums_in_memory:  # a longer sum would lose accuracy
            parts = max(parts, ceil_div(most, 128))
        parts = 1 << (parts - 1).bit_length()
        buckets[index] = Bucket(documents, transform.teams, parts, shares)
        launched.append(kernels.on_chip(name, log_size, limits, rows))
        floats = filter_blocks * parts * transform.teams * (2 << log_size)
        documents, spectra, shares = documents + most, max(spectra, floats), shares + floats
        bias_stride = max(bias_stride, parts * transform.team_threads)
    in_memory = bool(dict(launched[-1].defines)["PARKS_IN_MEMORY"])
    table = Buckets(len(launched), tuple(buckets))  # type: ignore[arg-type]
    return Plan(
        table, tuple(launched), documents, channels, spectra, shares, bias_stride, in_memory
    )
