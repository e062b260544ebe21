"""Chooses a call's transform and divides its work. All of it follows from shapes and limits."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import torch

from lswm_kernels.conv.backends.cuda.arguments import Windows
from lswm_kernels.conv.backends.cuda.kernels import (
    LOG_PIECE,
    ON_CHIP_LOG_SIZES,
    POINT_BYTES,
    Framing,
    Transform,
)
from lswm_kernels.runtime import ceil_div, devices
from lswm_kernels.runtime.devices import GpuLimits

MAX_LOG_SIZE = 22
MAX_LENGTH = 2**MAX_LOG_SIZE
MOST_LEVELS = 9  # in an outer pass, whose tile then fills a block
# Groups this large keep a GPU busy for much longer than the host takes to launch them.
SCRATCH_PER_MULTIPROCESSOR = 2**21
# The rest is for what streams through once: rows, spectra and partial sums. A smaller share takes
# more launches, and the host only just keeps up with these.
PIECES_SHARE_OF_L2 = 0.75
MOST_PIPELINE_LEVELS = 8  # more would give a tile more threads than a piece
MOST_ITEMS = 2**24  # windows of one filter in a launch; 32 bits count these, and its rows
MOST_ROWS = 2**32
WINDOW_ALIGNMENT = 16  # positions: a 32-byte sector of 16-bit values


class Choice(NamedTuple):
    """What overrides the estimate."""

    name: str | None = None  # of a plan
    multiprocessors: int | None = None  # to plan for; on fewer, each block takes more rows

    def limits(self, device: torch.device) -> GpuLimits:
        limits = devices.limits_of(device)
        if self.multiprocessors is None:
            return limits
        return replace(limits, multiprocessors=self.multiprocessors)


ESTIMATED = Choice()


class Form(Enum):
    """How a window's transform is launched. The last two have only a forward."""

    ON_CHIP = "on chip"
    THREE_PASS = "three passes"
    PIPELINE = "three passes in one launch"
    HALVES = "on chip, in halves"


class Problem(NamedTuple):
    rows: int  # that use each filter
    filters: int
    length: int
    lookbehind: int
    lookahead: int
    circular: bool
    backward: bool
    documents: bool = False  # the rows are documents, each of at most `length` positions
    own_skips: bool = False
    biased: bool = False


class Plan(NamedTuple):
    form: Form
    cost: float  # roughly, in instructions
    log_size: int  # of complex points; the transform holds twice as many positions
    log_piece: int  # of the on-chip transform: less than log_size in the three-pass form
    framing: Framing
    windows: Windows
    group_rows: int  # rows and filters go through in groups, which bounds the scratch
    group_filters: int
    round_filters: int  # of a group, that go through the three passes together

    @property
    def name(self) -> str:
        """With the positions that a transform holds."""
        kind = {Form.PIPELINE: "pipeline", Form.HALVES: "halves"}.get(self.form, "fft")
        return f"{kind}{2 << self.log_size}"

    @property
    def owns_whole_rows(self) -> bool:
        """Whether a window reads only the positions that it owns."""
        return self.framing != Framing.CIRCULAR and self.windows.per_row == 1


def make_plan(problem: Problem, limits: GpuLimits) -> Plan:
    return next(iter(ranked_plans(problem, limits).values()))


@functools.lru_cache(maxsize=4096)
def ranked_plans(problem: Problem, limits: GpuLimits) -> dict[str, Plan]:
    """Each plan that can do the job, by name, in the order of their estimated times."""
    if problem.rows > MOST_ROWS:
        raise ValueError(
            f'backend="cuda" takes up to {MOST_ROWS:,} rows for each filter, got {problem.rows:,}'
        )

    plans = []
    for form, log_size, framing, windows in _forms(problem, limits):
        transforms = problem.rows * windows.per_row + 0.5  # the taps go only one way
        transforms += 0.5 * (form == Form.HALVES)
        cost = problem.filters * transforms * 2**log_size * _point_cost(log_size, framing, form)
        log_piece = _log_piece(log_size, problem.backward, limits)
        groups = _groups(problem, form, log_size, log_piece, windows.per_row, limits)
        plans.append(Plan(form, cost, log_size, log_piece, framing, windows, *groups))
    return {plan.name: plan for plan in sorted(plans, key=lambda plan: plan.cost)}


def _forms(problem: Problem, limits: GpuLimits) -> Iterator[tuple[Form, int, Framing, Windows]]:
    for log_size, framing, windows in _candidates(problem):
        on_chip = _log_piece(log_size, problem.backward, limits) == log_size
        yield Form.ON_CHIP if on_chip else Form.THREE_PASS, log_size, framing, windows
        if on_chip or problem.backward:
            continue
        least_ring = 4 * POINT_BYTES << log_size
        if log_size <= LOG_PIECE + MOST_PIPELINE_LEVELS and least_ring <= limits.l2_cache:
            yield Form.PIPELINE, log_size, framing, windows
        half = log_size - 1
        # The halves need as much shared memory as a backward.
        fits = _log_piece(half, True, limits) == half
        if fits and framing in (Framing.HALF, Framing.PADDED) and not problem.lookahead:
            yield Form.HALVES, half, Framing.HALVES, Windows(2, 2**half, 0)


def _candidates(problem: Problem) -> Iterator[tuple[int, Framing, Windows]]:
    """For each size of transform that can do the job, how the rows lie in it."""
    length, before, after = problem.length, problem.lookbehind, problem.lookahead
    if problem.backward:  # a correlation reads the other way
        before, after = after, before
    whole_row = Windows(1, length, 0)
    if problem.documents:
        yield (length - 1).bit_length(), Framing.DOCUMENT, whole_row
        return
    for log_size in range(ON_CHIP_LOG_SIZES[0], MAX_LOG_SIZE + 1):
        size = 2**log_size
        if not problem.circular and length <= size:
            yield log_size, Framing.HALF if length == size else Framing.PADDED, whole_row
            return
        if not problem.circular and length + max(before, after) <= 2 * size:
            yield log_size, Framing.SLIDING, whole_row  # both ends share the same zeros
            continue
        lead = ceil_div(before, WINDOW_ALIGNMENT) * WINDOW_ALIGNMENT
        hop = (2 * size - lead - after) // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT
        if hop > 0:
            framing = Framing.CIRCULAR if problem.circular else Framing.SLIDING
            yield log_size, framing, Windows(ceil_div(length, hop), hop, lead)


def _point_cost(log_size: int, framing: Framing, form: Form) -> float:
    """Roughly, the instructions that an SM could issue while it convolves one complex point."""
    both_halves = framing in (Framing.SLIDING, Framing.CIRCULAR)
    # Memory sets the pace from 512 to 2,048 points. Smaller teams read short stretches, and larger
    # ones do more arithmetic. Three separate passes wait for the host to launch them.
    on_chip = 100 + 16 * max(9 - log_size, 0, log_size - 11)
    transform = {
        Form.ON_CHIP: on_chip,
        Form.HALVES: on_chip + 20,
        Form.PIPELINE: 120 + 8 * log_size,
        Form.THREE_PASS: 400,
    }[form]
    return transform + 40 * both_halves


def _log_piece(log_size: int, backward: bool, limits: GpuLimits) -> int:
    if log_size in ON_CHIP_LOG_SIZES and Transform(log_size, log_size).fits(backward, limits):
        return log_size
    return max(LOG_PIECE, log_size - MOST_LEVELS)


def _groups(
    problem: Problem, form: Form, log_size: int, log_piece: int, windows: int, limits: GpuLimits
) -> tuple[int, int, int]:
    """As many rows as fit with one filter, then as many filters. Sizes here count spectra."""
    budget = limits.multiprocessors * SCRATCH_PER_MULTIPROCESSOR / (POINT_BYTES << log_size)
    # A filter keeps its taps' spectrum. Backward adds their gradient's, and one share of that.
    per_filter, transform = 1 + 2 * problem.backward, Transform(log_piece, log_piece)
    rows = MOST_ITEMS // windows
    cached = limits.l2_cache * PIECES_SHARE_OF_L2 / (POINT_BYTES << log_size)
    if form == Form.HALVES:
        per_filter = 2
    if form == Form.PIPELINE:  # it has no rounds, and counts its tasks in 32 bits
        rows = _even_share(problem.rows, (MOST_ITEMS >> log_size - LOG_PIECE) // windows)
        most = min(int(budget - cached), 2**28 // (rows * windows << log_size - LOG_PIECE))
        return rows, (filters := _even_share(problem.filters, most)), filters
    if form == Form.THREE_PASS:
        per_row: float = windows * (1 + problem.backward)  # the pieces of z, and of g
        rows = _even_share(problem.rows, min(rows, int(cached / per_row)))
        round_filters = max(1, int(cached / (per_row * rows)))
        rounds = max(1, int((budget - 1.5 * cached) / (per_filter + 1) / round_filters))
        return rows, min(problem.filters, rounds * round_filters), round_filters
    per_row = windows / most_turns(log_size, backward=True) if problem.backward else 0  # sums
    # Each of these takes a float for each thread, at most.
    per_row += (problem.own_skips + problem.biased) * windows * 0.5 / 2**transform.log_points
    if per_row:  # each team of a block writes a sum, however few the filters
        rows = min(rows, int((budget - per_filter) / (per_row * transform.teams)))
    rows = _even_share(problem.rows, rows)
    filters = _even_share(problem.filters, int(budget / (per_filter + per_row * rows)))
    return rows, filters, filters


def _even_share(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, max(1, most)))


def most_turns(log_size: int, backward: bool) -> int:
    """How many windows a team may take in turn.

    Longer running sums lose accuracy. Where they are kept in memory, short turns let concurrent
    blocks share a filter's spectrum, which leaves room for the sums in L2.
    """
    return 16 if backward and Transform(log_size, log_size).sums_in_memory else 128


@functools.lru_cache(maxsize=4096)
def share_out(
    log_size: int, backward: bool, filters: int, items: int, limits: GpuLimits
) -> tuple[int, int]:
    """The blocks of an on-chip launch, and how many of them share each filter's `items` windows."""
    transform = Transform(log_size, log_size)
    filter_blocks = ceil_div(filters, transform.teams)
    wave = limits.multiprocessors * transform.resident_blocks(backward, limits)
    parts = best_parts(filter_blocks, items, wave, most_turns(log_size, backward), backward)
    return filter_blocks * parts, parts


def best_parts(filter_blocks: int, items: int, wave: int, most_turns: int, backward: bool) -> int:
    """More parts waste less of the last wave, but each starts cold and writes its own sum."""
    overhead = 1 if backward else 0.25  # in items

    def duration(parts: int) -> float:
        return ceil_div(filter_blocks * parts, wave) * (ceil_div(items, parts) + overhead)

    turns = range(min(items, most_turns), 0, -1)
    return min((ceil_div(items, each) for each in turns), key=duration)
