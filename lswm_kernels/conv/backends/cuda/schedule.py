"""Takes a call through the transforms in groups of filters and rows, which bounds the scratch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.backends import documents
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda import trial
from lswm_kernels.conv.backends.cuda.arguments import (
    ABSENT,
    BackwardRows,
    Gated,
    Output,
    OwnSkips,
    Rows,
    TapRows,
    Taps,
    Windows,
    has_own_skips,
)
from lswm_kernels.conv.backends.cuda.kernels import Activation, Framing, RowFormat
from lswm_kernels.conv.backends.cuda.on_chip import Group, Halves, OnChip, Wanted
from lswm_kernels.conv.backends.cuda.plan import (
    Choice,
    Form,
    Plan,
    Problem,
    make_plan,
    ranked_plans,
)
from lswm_kernels.conv.backends.cuda.three_pass import Pipeline, ThreePass
from lswm_kernels.runtime.devices import GpuLimits


def forward(call: Call, z: Gated, output: Output, choice: Choice) -> None:
    for bucket, cut in [(None, call)] if call.resets is None else documents.buckets(call):
        _forward(_tested(cut, bucket, (z, output.y), choice, backward=False), z, output)


def backward(call: Call, rows: BackwardRows, gradients: Gradients, choice: Choice) -> None:
    if call.resets is None:
        return _backward(_tested(call, None, rows[:5], choice, backward=True), rows, gradients)
    for bucket, cut, shares in documents.buckets_with_gradients(call, gradients):
        _backward(_tested(cut, bucket, rows[:5], choice, backward=True), rows, shares)


def _forward(schedule: "Schedule", z: Gated, output: Output) -> None:
    for filters, form in schedule.filter_groups():
        f = form.spectrum(schedule.taps(schedule.call, filters))
        for group in schedule.row_groups(filters, with_skips=True):
            form.forward(f, group, z, output)


def _backward(schedule: "Schedule", rows: BackwardRows, gradients: Gradients) -> None:
    call, plan, biased = schedule.call, schedule.plan, schedule.problem.biased
    # f ∗ z reads beyond a window's own positions, which df must not count. And an activation
    # needs the row on chip, with registers to spare.
    roomy = plan.form == Form.ON_CHIP and plan.framing != Framing.SLIDING
    apart = not plan.owns_whole_rows or (biased and not roomy)
    if apart and (biased or gradients.needs_output):
        schedule, rows = _output_first(schedule, rows, gradients)
        gradients = gradients._replace(post_gate=None, bias=None)
        if not gradients.needs_g:
            return
    own_dskip = gradients.skip if schedule.own_skips else None
    wanted = Wanted(gradients.needs_df, own_dskip is not None, gradients.bias is not None)
    needs_f = gradients.needs_f or schedule.format.activation != Activation.NONE
    for filters, form in schedule.filter_groups():
        assert not isinstance(form, Halves)
        f = form.spectrum(schedule.taps(call, filters)) if needs_f else None
        df, by_group = None, []
        for group in schedule.row_groups(filters, with_skips=needs_f):
            sums = form.backward(f, group, rows, wanted)
            df = sums.df if df is None or sums.df is None else df.add_(sums.df)
            by_group.append((sums.skip, sums.bias))
        if df is not None:
            form.tap_gradients(df, schedule.taps(gradients, filters))
        for total, shares in zip(
            (own_dskip, gradients.bias), zip(*by_group, strict=True), strict=True
        ):
            if total is not None:
                by_item = torch.cat(shares, 1).view(len(filters), -1, *schedule.items_of_a_sample)
                to = total.view(-1, call.sharers)[filters.start : filters.stop]
                torch.sum(by_item, (1, 3), out=to)


def _output_first(
    schedule: "Schedule", rows: BackwardRows, gradients: Gradients
) -> tuple["Schedule", BackwardRows]:
    """Has the forward kernels write post_gate's gradient, and with a bias or an activation, g.

    Returns what is left of the backward, which has neither.
    """
    u, biased, g = schedule.call.u, schedule.problem.biased, ABSENT
    if biased and gradients.needs_g:
        # A bucket of documents leaves the others' positions unwritten.
        allocate = u.new_zeros if schedule.problem.documents else u.new_empty
        g = Gated(Rows.of(wide := allocate(u.shape, dtype=torch.float32)), rows.g.gate)
    _forward(schedule.forward_twin(), rows.z, Output(rows.output, rows.bias, g))
    if gradients.bias is not None:
        torch.sum(wide, (0, 2), out=gradients.bias)
    rest = rows._replace(g=Gated(g.rows) if biased else rows.g, output=ABSENT, bias=None)
    return schedule.but(activation=Activation.NONE, wide_g=biased), rest


def problem_of(call: Call, bucket: documents.Bucket | None, backward: bool) -> Problem:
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
        own_skips=has_own_skips(call),
        biased=call.bias is not None or call.activation is not None,
    )


def _tested(
    call: Call,
    bucket: documents.Bucket | None,
    rows: tuple[Gated, ...],
    choice: Choice,
    backward: bool,
) -> "Schedule":
    """A schedule whose kernels have passed their self-test."""
    device, sharers = call.u.device, call.sharers
    problem, limits = problem_of(call, bucket, backward), choice.limits(device)
    plans = ranked_plans(problem, limits)
    plan = plans.get(choice.name or "") or make_plan(problem, limits)
    paired = bucket is None and all(part.in_aligned_pairs for pair in rows for part in pair)
    format = RowFormat(
        call.u.dtype, plan.framing, paired, sharers > 1, problem.own_skips, Activation.of(call)
    )
    trial.require(device, trial.Transforms(backward, plan.name, plan.log_size, format))
    table = None
    if bucket is not None:
        table = upload(pad(torch.from_numpy(bucket.documents).int(), (0, 1)), device)
    return Schedule(call, problem, plan, format, limits, table)


@dataclass(frozen=True)
class Schedule:
    """One direction of a call, or of one bucket of its documents: the plan and its groups."""

    call: Call
    problem: Problem
    plan: Plan
    format: RowFormat
    limits: GpuLimits
    documents: Tensor | None

    @property
    def own_skips(self) -> bool:
        return self.problem.own_skips

    @property
    def items_of_a_sample(self) -> tuple[int, int]:
        return self.call.sharers, self.plan.windows.per_row

    def but(self, **changes: Any) -> "Schedule":
        """With another format."""
        return replace(self, format=self.format._replace(**changes))

    def forward_twin(self) -> "Schedule":
        """Of a backward. It has the same size of transform, so one self-test covers both."""
        problem = self.problem._replace(backward=False)
        plans = ranked_plans(problem, self.limits).values()
        like = self.plan.log_size, self.plan.framing
        plan = next(each for each in plans if (each.log_size, each.framing) == like)
        return replace(self.but(writes_g=problem.biased), problem=problem, plan=plan)

    def filter_groups(self) -> Iterator[tuple[range, OnChip | Halves | ThreePass]]:
        plan = self.plan
        for filters in groups(self.problem.filters, plan.group_filters):
            form = OnChip(self.call.u.device, self.limits, plan.log_size, self.format, len(filters))
            if plan.log_piece < plan.log_size:
                passes = Pipeline if plan.form == Form.PIPELINE else ThreePass
                yield filters, passes(form, plan.log_piece, plan.round_filters)
            else:
                yield filters, Halves(form) if plan.form == Form.HALVES else form

    def row_groups(self, filters: range, with_skips: bool) -> Iterator[Group]:
        (sharers, per_row), skip = self.items_of_a_sample, self.call.skip
        for rows in groups(self.problem.rows, self.plan.group_rows):
            skips = OwnSkips()
            if self.own_skips and with_skips and skip is not None:
                items = torch.arange(rows.start * per_row, rows.stop * per_row, device=skip.device)
                by_filter = skip.reshape(-1, sharers)[filters.start : filters.stop]
                skips = OwnSkips(by_filter.index_select(1, items // per_row % sharers), len(items))
            windows = Windows(
                *self.plan.windows[:3], filters.start, rows.start, sharers, self.documents
            )
            yield Group(windows, len(rows) * per_row, skips)

    def taps(self, record: Call | Gradients, filters: range) -> Taps:
        tensors = [record.kernel, record.reverse_kernel, None if self.own_skips else record.skip]
        if len(filters) < self.problem.filters:  # slicing takes as long as a launch
            tensors = [x if x is None else x[filters.start : filters.stop] for x in tensors]
        return Taps._make(map(TapRows.of, tensors))


def groups(total: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, total)) for start in range(0, total, size))
