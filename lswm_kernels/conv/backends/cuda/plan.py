"""Chooses a call's transform and divides its work. All of it follows from shapes and limits."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from lswm_kernels.conv.backends.cuda.arguments import Windows
from lswm_kernels.conv.backends.cuda.kernels import (
    ON_CHIP_LOG_SIZES,
    POINT_BYTES,
    Framing,
    Transform,
)
from lswm_kernels.runtime import ceil_div
from lswm_kernels.runtime.devices import GpuLimits

MAX_LOG_SIZE = 22
MAX_LENGTH = 2**MAX_LOG_SIZE
MOST_LEVELS = 9  # in an outer pass, whose tile then fills a block
# Groups this large keep a GPU busy for much longer than the host takes to launch them.
SCRATCH_PER_MULTIPROCESSOR = 2**21
# The rest is for what streams through once: rows, spectra and partial sums. A smaller share takes
# more launches, and the host only just keeps up with these.
PIECES_SHARE_OF_L2 = 0.75
MOST_ITEMS = 2**24  # windows of one filter in a launch; 32 bits count these, and its rows
MOST_ROWS = 2**32
WINDOW_ALIGNMENT = 16  # positions: a 32-byte sector of 16-bit values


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


class Plan(NamedTuple):
    log_size: int  # of complex points; the transform holds twice as many positions
    log_piece: int  # of the on-chip transform: less than log_size in the three-pass form
    framing: Framing
    windows: Windows
    group_rows: int  # rows and filters go through in groups, which bounds the scratch
    group_filters: int
    round_filters: int  # of a group, that go through the three passes together

    @property
    def owns_whole_rows(self) -> bool:
        """Whether a window reads only the positions that it owns."""
        return self.framing != Framing.CIRCULAR and self.windows.per_row == 1


def make_plan(problem: Problem, limits: GpuLimits) -> Plan:
    return next(iter(ranked_plans(problem, limits).values()))


@functools.lru_cache(maxsize=4096)
def ranked_plans(problem: Problem, limits: GpuLimits) -> dict[int, Plan]:
    """A plan for each `log_size` that can do the job, in the order of their estimated times."""
    if problem.rows > MOST_ROWS:
        raise ValueError(
            f'backend="cuda" takes up to {MOST_ROWS:,} rows for each filter, got {problem.rows:,}'
        )

    def cost(candidate: tuple[int, Framing, Windows]) -> float:
        log_size, framing, windows = candidate
        on_chip = _log_piece(log_size, problem.backward, limits) == log_size
        transforms = problem.rows * windows.per_row + 0.5  # the taps go only one way
        return transforms * 2**log_size * _point_cost(log_size, framing, on_chip)

    plans = {}
    for log_size, framing, windows in sorted(_candidates(problem), key=cost):
        log_piece = _log_piece(log_size, problem.backward, limits)
        groups = _groups(problem, log_size, log_piece, windows.per_row, limits)
        plans[log_size] = Plan(log_size, log_piece, framing, windows, *groups)
    return plans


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


def _point_cost(log_size: int, framing: Framing, on_chip: bool) -> float:
    """Roughly, the instructions that an SM could issue while it convolves one complex point."""
    both_halves = framing in (Framing.SLIDING, Framing.CIRCULAR)
    # Memory sets the pace from 512 to 2,048 points, and in the three-pass form, which moves 40
    # bytes. Smaller teams read short stretches, and larger ones do more arithmetic.
    transform = 100 + 16 * max(9 - log_size, 0, log_size - 11) if on_chip else 400
    return transform + 40 * both_halves


def _log_piece(log_size: int, backward: bool, limits: GpuLimits) -> int:
    if log_size in ON_CHIP_LOG_SIZES and Transform(log_size, log_size).fits(backward, limits):
        return log_size
    return max(12, log_size - MOST_LEVELS)


def _groups(
    problem: Problem, log_size: int, log_piece: int, windows: int, limits: GpuLimits
) -> tuple[int, int, int]:
    """As many rows as fit with one filter, then as many filters. Sizes here count spectra."""
    budget = limits.multiprocessors * SCRATCH_PER_MULTIPROCESSOR / (POINT_BYTES << log_size)
    # A filter keeps its taps' spectrum. Backward adds their gradient's, and one share of that.
    per_filter, transform = 1 + 2 * problem.backward, Transform(log_piece, log_piece)
    rows = MOST_ITEMS // windows
    if log_piece < log_size:
        cached = limits.l2_cache * PIECES_SHARE_OF_L2 / (POINT_BYTES << log_size)
        per_row: float = windows * (1 + problem.backward)  # the pieces of z, and of g
        rows = _even_share(problem.rows, min(rows, int(cached / per_row)))
        round_filters = max(1, int(cached / (per_row * rows)))
        rounds = max(1, int((budget - 1.5 * cached) / (per_filter + 1) / round_filters))
        return rows, min(problem.filters, rounds * round_filters), round_filters
    per_row = windows / most_turns(log_size, backward=True) if problem.backward else 0  # sums
    if problem.own_skips:  # a float for each thread, at most
        per_row += windows * 0.5 / 2**transform.log_points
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
    """The blocks of an on-chip launch, and how many of them share each filter's `items` windows.

    More parts waste less of the last wave of blocks, but each starts cold and writes its own sum.
    """
    transform = Transform(log_size, log_size)
    filter_blocks = ceil_div(filters, transform.teams)
    wave = limits.multiprocessors * transform.resident_blocks(backward, limits)
    overhead = 1 if backward else 0.25  # in windows

    def duration(parts: int) -> float:
        return ceil_div(filter_blocks * parts, wave) * (ceil_div(items, parts) + overhead)

    turns = range(min(items, most_turns(log_size, backward)), 0, -1)
    parts = min((ceil_div(items, each) for each in turns), key=duration)
    return filter_blocks * parts, parts
