"""Takes a call through the kernels in groups of filters and rows, which bounds the scratch."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.backends import documents
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda import trial
from lswm_kernels.conv.backends.cuda.arguments import Gated, OwnSkips, Rows, TapRows, Taps
from lswm_kernels.conv.backends.cuda.kernels import RowFormat
from lswm_kernels.conv.backends.cuda.on_chip import BackwardRows, Group, OnChip
from lswm_kernels.conv.backends.cuda.plan import MAX_LENGTH, Problem, make_plan, ranked_plans
from lswm_kernels.conv.backends.cuda.three_pass import ThreePass
from lswm_kernels.runtime import cuda, devices, self_test


class Choice(NamedTuple):
    """What overrides the estimate."""

    log_size: int | None = None
    multiprocessors: int | None = None  # to plan for; on fewer, each block takes more rows


ESTIMATED = Choice()


def unsupported(device: torch.device, dtype: torch.dtype, length: int) -> str | None:
    if reason := cuda.unavailable(device):
        return reason
    if dtype not in cuda.ELEMENTS:
        return f'it computes in fp32, and u is {dtype}; use backend="torch"'
    if length > MAX_LENGTH:
        return f'it takes lengths up to {MAX_LENGTH:,}, and L is {length:,}; use backend="torch"'
    return None


def plans(call: Call, backward: bool) -> dict[str, Choice]:
    """By the positions that a transform holds. A document's own length sets its transform."""
    if call.resets is not None:
        return {"documents": ESTIMATED}
    return _choices(_problem(call, None, backward), devices.limits_of(call.u.device))


@functools.lru_cache(maxsize=4096)
def _choices(problem: Problem, limits: devices.GpuLimits) -> dict[str, Choice]:
    return {f"fft{2 << log_size}": Choice(log_size) for log_size in ranked_plans(problem, limits)}


def forward(call: Call, y: Tensor, choice: Choice = ESTIMATED) -> None:
    z = Gated(Rows.of(call.u), Rows.of(call.pre_gate))
    output = Gated(Rows.of(y), Rows.of(call.post_gate))
    for bucket, cut in [(None, call)] if call.resets is None else documents.buckets(call):
        _forward(Schedule(cut, bucket, (z, output), choice, backward=False), z, output)


def backward(call: Call, dy: Tensor, gradients: Gradients, choice: Choice = ESTIMATED) -> None:
    # The kernels write along rows, so a channel-last gradient is written elsewhere and copied.
    staged = {
        name: rows.new_empty(rows.shape)
        for name, rows in zip(Gradients._fields, gradients, strict=True)
        if rows is not None and rows.ndim == 3 and rows.stride(2) != 1
    }
    wanted = gradients._replace(**staged) if staged else gradients
    u, pre_gate, post_gate, dy_rows = map(Rows.of, (*wanted.rows_read(call), dy))
    rows = BackwardRows(
        z=Gated(u, pre_gate),
        g=Gated(dy_rows, post_gate),
        output=Gated(Rows.of(wanted.post_gate), dy_rows),
        du=Gated(Rows.of(wanted.u), pre_gate),
        dpre_gate=Gated(Rows.of(wanted.pre_gate), u),
    )
    if call.resets is None:
        _backward(Schedule(call, None, rows, choice, backward=True), rows, wanted)
    else:
        for bucket, cut, shares in documents.buckets_with_gradients(call, wanted):
            _backward(Schedule(cut, bucket, rows, choice, backward=True), rows, shares)
    for name, result in staged.items():
        getattr(gradients, name).copy_(result)


def _forward(schedule: "Schedule", z: Gated, y: Gated) -> None:
    for filters, form in schedule.filter_groups():
        f = form.spectrum(schedule.taps(schedule.call, filters))
        for group in schedule.row_groups(filters, with_skips=True):
            form.forward(f, group, z, y)


def _backward(schedule: "Schedule", rows: BackwardRows, gradients: Gradients) -> None:
    call = schedule.call
    if gradients.needs_output and not schedule.plan.owns_whole_rows:
        # f ∗ z reads beyond a window's own positions, which df must not count.
        _forward(Schedule(call, None, rows, ESTIMATED, backward=False), rows.z, rows.output)
        rows, gradients = rows._replace(output=Gated()), gradients._replace(post_gate=None)
        if not gradients.needs_g:
            return
    own_dskip = gradients.skip if schedule.own_skips else None
    for filters, form in schedule.filter_groups():
        f = form.spectrum(schedule.taps(call, filters)) if gradients.needs_f else None
        df, overlaps = None, []
        for group in schedule.row_groups(filters, with_skips=f is not None):
            share, overlap = form.backward(
                f, group, rows, gradients.needs_df, own_dskip is not None
            )
            df = share if df is None or share is None else df.add_(share)
            overlaps += [] if overlap is None else [overlap]
        if df is not None:
            form.tap_gradients(df, schedule.taps(gradients, filters))
        if own_dskip is not None:
            by_channel = torch.cat(overlaps, 1).view(len(filters), -1, *schedule.items_of_a_sample)
            to = own_dskip.view(-1, call.sharers)[filters.start : filters.stop]
            torch.sum(by_channel, (1, 3), out=to)


def _problem(call: Call, bucket: documents.Bucket | None, backward: bool) -> Problem:
    (samples, channels, length), sharers = call.u.shape, call.sharers
    if bucket is not None:
        samples, length = len(bucket.documents), bucket.size
    return Problem(
        rows=samples * sharers,
        filters=channels // sharers,
        length=length,
        lookbehind=call.lookbehind,
        lookahead=call.lookahead,
        circular=call.circular,
        backward=backward,
        documents=bucket is not None,
        own_skips=sharers > 1 and call.skip is not None and len(call.skip) == channels,
    )


def _trial(kernels: trial.Kernels, device: torch.device) -> self_test.Trial:
    sweep = backward if kernels.backward else forward
    choice = Choice(kernels.log_size, multiprocessors=1)
    return trial.trial(kernels, device, functools.partial(sweep, choice=choice))


class Schedule:
    """One direction of a call, or of one bucket of its documents: the plan and its groups.

    Making one tests the kernels that it will launch.
    """

    def __init__(
        self,
        call: Call,
        bucket: documents.Bucket | None,
        rows: tuple[Gated, ...],
        choice: Choice,
        backward: bool,
    ) -> None:
        self.call, device = call, call.u.device
        self.limits = limits = devices.limits_of(device)
        if choice.multiprocessors is not None:
            self.limits = limits = replace(limits, multiprocessors=choice.multiprocessors)
        problem, sharers = _problem(call, bucket, backward), call.sharers
        self.filters, self.rows, self.own_skips = problem.filters, problem.rows, problem.own_skips
        if choice.log_size is None:
            self.plan = plan = make_plan(problem, limits)
        else:
            self.plan = plan = ranked_plans(problem, limits)[choice.log_size]
        paired = bucket is None and all(part.in_aligned_pairs for pair in rows for part in pair)
        self.format = RowFormat(call.u.dtype, plan.framing, paired, sharers > 1, self.own_skips)
        kernels = trial.Kernels(backward, plan.log_size, self.format)
        self_test.require(device, kernels, cuda.compiler.version, lambda: _trial(kernels, device))
        table = None
        if bucket is not None:
            table = torch.nn.functional.pad(bucket.documents, (0, 1)).int()
            table = upload(table, device)
        self.windows = plan.windows._replace(sharers=sharers, documents=table)
        self.items_of_a_sample = sharers, plan.windows.per_row

    def filter_groups(self) -> Iterator[tuple[range, OnChip | ThreePass]]:
        plan = self.plan
        for filters in _groups(self.filters, plan.group_filters):
            form = OnChip(self.call.u.device, self.limits, plan.log_size, self.format, len(filters))
            on_chip = plan.log_piece == plan.log_size
            yield filters, form if on_chip else ThreePass(form, plan.log_piece, plan.round_filters)

    def row_groups(self, filters: range, with_skips: bool) -> Iterator[Group]:
        (sharers, per_row), skip = self.items_of_a_sample, self.call.skip
        for rows in _groups(self.rows, self.plan.group_rows):
            skips = OwnSkips()
            if self.own_skips and with_skips and skip is not None:
                items = torch.arange(rows.start * per_row, rows.stop * per_row, device=skip.device)
                by_filter = skip.reshape(-1, sharers)[filters.start : filters.stop]
                skips = OwnSkips(by_filter.index_select(1, items // per_row % sharers), len(items))
            windows = self.windows._replace(first_filter=filters.start, first_row=rows.start)
            yield Group(windows, len(rows) * per_row, skips)

    def taps(self, record: Call | Gradients, filters: range) -> Taps:
        tensors = [record.kernel, record.reverse_kernel, None if self.own_skips else record.skip]
        if len(filters) < self.filters:  # a small call would spend as long slicing as launching
            tensors = [x if x is None else x[filters.start : filters.stop] for x in tensors]
        return Taps._make(map(TapRows.of, tensors))


def _groups(total: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, total)) for start in range(0, total, size))
