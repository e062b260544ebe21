"""Evaluation in parallel over time, for weights that forget where they started.

1. A trial runs the first steps from two different carries, to see how soon the two runs meet.
2. Each row is cut into chunks several times that long. All run at once, from a blank carry.
3. Each chunk's end is handed to the next chunk, which runs again from there and overwrites its
   outputs until it meets its first run.

Whatever does not meet is finished sequentially.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import (
    Backend,
    Backward,
    Forward,
    Gradients,
    allows_tf32,
)
from lswm_kernels.recurrence.backends.gpu import OnGpu
from lswm_kernels.recurrence.schedules.chunks import (
    BackwardInChunks,
    Chunks,
    Direction,
    ForwardInChunks,
)

# Two runs have met when they agree to this many epsilons of the operands' dtype.
_EPSILONS_32_BITS, _EPSILONS_16_BITS = 64, 2
_COMPARISONS = 4  # the most over which an element's size is taken
# A chunk is at least this many times as long as the trial took.
_MARGIN = 2
# A failed attempt with this many chunks cost so little that longer chunks are worth a try.
_CHEAP_FAILURE = 16


@dataclass(frozen=True)
class TimeParallel:
    """A backend's `Sweeps`, in chunks where that pays, or wherever possible if `forced`."""

    backend: Backend
    forced: bool

    def forward(self, call: Forward) -> Tensor:
        direction = ForwardInChunks(self.backend, call)
        if not (self.forced or _pays(direction)):
            return self.backend.forward(call)
        return _travel(direction, call.state)

    def backward(self, call: Backward) -> Gradients:
        direction = BackwardInChunks(self.backend, call)
        if not (self.forced or _pays(direction)):
            return self.backend.backward(call)
        return direction.gradients(_travel(direction, call.dstate))


def _most_chunks(direction: Direction) -> int:
    rows, _, heads, width = direction.sizes
    device = direction.call.state.device
    return direction.backend.concurrent_rows(device, direction.dtype, heads, width) // rows


def _pays(direction: Direction) -> bool:
    """Whether the device has room for chunks, and the sweep is long beside the host's work."""
    _, steps, heads, width = direction.sizes
    # A step takes about the same time on a GPU at any width that leaves room for chunks.
    work = 64**2 if direction.call.state.is_cuda else heads * width**2
    return _most_chunks(direction) >= 2 and steps >= 4096 and steps * work >= 2**27


def _travel(direction: Direction, carry: Tensor) -> Tensor:
    """Takes carry [B, 5, D] through every step, and fills the direction's outputs."""
    rows, steps, _, _ = direction.sizes
    done, converged = 0, False
    counts: list[int] = []
    memory = _trial(direction, carry)
    while memory is not None and not converged:
        chunks = _cut(done, steps - done, memory, _most_chunks(direction), rows)
        if counts and chunks.number < _CHEAP_FAILURE:
            break
        accepted, carry, converged = _attempt(direction, chunks, carry, memory)
        done, memory = done + accepted, chunks.spacing
        counts.append(chunks.number)
    publish(ParallelReport(direction.name, converged, 2 * len(counts), sum(counts), done, steps))
    if done < steps:
        carry = direction.run(Chunks(done, 1, 0), range(steps - done), carry[:, None])[:, 0]
    return carry.contiguous()


def _trial(direction: Direction, carry: Tensor) -> int | None:
    """The steps that two different carries take to meet, or None if that is too many to wait."""
    twins = Chunks(direction.leading_padding(), number=2, spacing=0)
    steps = direction.sizes.steps - twins.start
    other = carry + (carry.abs() + 1) / 8
    pair, comparison = torch.stack([carry, other], 1), _comparison(direction)
    for piece in _pieces(32, max(steps // 24, min(steps // 4, 512)), lambda stop: stop // 3):
        pair = direction.run(twins, piece, pair, write=False)
        held = direction.held(twins, piece.stop - 1)[:, :1]
        if (comparison.met(pair[:, :1], pair[:, 1:]) | held).all():
            return piece.stop
    return None


def _cut(start: int, steps: int, memory: int, most: int, rows: int) -> Chunks:
    count = max(2, min(most, steps // (_MARGIN * memory)))
    if rows > 1:  # the chunks of several rows need no copy if they leave no step over
        count = next((c for c in range(count, max(count // 2, 1), -1) if steps % c == 0), count)
    return Chunks(start, count, steps // count)


def _attempt(
    direction: Direction, chunks: Chunks, carry: Tensor, memory: int
) -> tuple[int, Tensor, bool]:
    """Returns the number of steps now written, the carry after them, and whether that is all."""
    length = chunks.spacing
    # The runs are compared often where the trial met, and then ever more rarely.
    horizon = min(length, max(length // 4, 3 * memory))
    pieces = list(_pieces(memory // 2, horizon, lambda stop: stop // (5 if stop < memory else 2)))
    # Padding hands a carry on unchanged, so a chunk that follows only padding starts from it too.
    known = direction.held(chunks, length - 1).roll(1, 1)
    known[:, 0] = True
    first = carry[:, None].where(known[..., None, None], carry.new_tensor(direction.blank)[:, None])
    first_run = []
    for piece in pieces:
        first = direction.run(chunks, piece, first)
        first_run.append(first)
    if pieces[-1].stop < length:
        first = direction.run(chunks, range(pieces[-1].stop, length), first)

    second, comparison = torch.cat([carry[:, None], first[:, :-1]], 1), _comparison(direction)
    for piece, earlier in zip(pieces, first_run, strict=True):
        second = direction.run(chunks, piece, second)
        held = direction.held(chunks, piece.stop - 1)
        met = comparison.met(second, earlier) | held | known
        if (right := int(met.all(0).cumprod(0).sum())) == chunks.number:
            break

    # A row that ended during the second run has its true carry there.
    held_at_start = direction.held(chunks, 0)
    ends = second.where((held & ~held_at_start)[..., None, None], first)
    accepted, converged = right * length, right == chunks.number
    if not converged:
        if not direction.keeps_first_chunks(chunks):
            return 0, carry, False
        # The first chunk that did not meet had a true start, so its second run is right too.
        accepted, ends[:, right] = accepted + piece.stop, second[:, right]
    ran = ~(held_at_start & direction.held(chunks, length - 1))
    last = (ran * torch.arange(chunks.number, device=ran.device)).amax(1).clamp(max=right)
    return accepted, ends.take_along_dim(last[:, None, None, None], 1)[:, 0], converged


def _pieces(first: int, steps: int, next_length: Callable[[int], int]) -> Iterator[range]:
    """Cuts `steps` steps into pieces, after each of which two runs can be compared."""
    piece = range(min(max(first, 1), steps))
    while piece:
        yield piece
        piece = range(piece.stop, min(steps, piece.stop + max(8, next_length(piece.stop))))


class Comparison:
    """Follows pairs of runs, and says which have met.

    Each element of the carry is held to its own size, because a weight can magnify a small one. A
    value may pass through zero, so that size is its largest over the last few comparisons, and the
    runs must agree at all of those. A value that is tiny for a while either shows its difference
    against its tiny size, or was already right when it was large.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        epsilons = _EPSILONS_16_BITS if dtype.itemsize == 2 else _EPSILONS_32_BITS
        self._tolerance = epsilons * torch.finfo(dtype).eps
        self._recent: deque[Tensor] = deque(maxlen=_COMPARISONS)
        self._met: Any = False

    def met(self, a: Tensor, b: Tensor) -> Tensor:
        """a and b are carries [B, chunks, 5, D] after the same step. Returns [B, chunks]."""
        self._recent.appendleft(torch.stack([(a - b).abs(), a.abs().minimum(b.abs())]))
        for difference, size in itertools.accumulate(self._recent, torch.maximum):
            # NaN agrees with nothing. Denormals count as zero, because kernels may flush them.
            agrees = difference <= self._tolerance * size + torch.finfo(size.dtype).tiny
            self._met = agrees.flatten(2).all(2) | self._met
        return self._met


def _comparison(direction: Direction) -> Comparison:
    in_tf32 = isinstance(direction.backend, OnGpu) and allows_tf32(direction.dtype)
    return Comparison(torch.float16 if in_tf32 else direction.dtype)  # the same mantissa


class ParallelReport(NamedTuple):
    """What `parallel` did in one forward or backward pass over a sequence.

    Attributes:
        direction: "forward" or "backward".
        converged: whether every chunk was accepted. If not, the rest ran sequentially.
        sweeps: how often the chunks ran: twice in each attempt, and never if the trial failed.
        chunks: how many chunks each row was cut into, over all attempts.
        parallel_steps: how many steps were accepted from chunks.
        steps: the sequence's length.
    """

    direction: str
    converged: bool
    sweeps: int
    chunks: int
    parallel_steps: int
    steps: int


# Shared by all threads, since autograd runs a GPU's backward on its own.
_listeners: dict[int, list[ParallelReport]] = {}


@contextmanager
def parallel_reports() -> Iterator[list[ParallelReport]]:
    """A context manager whose list gains a `ParallelReport` each time that `parallel` is tried."""
    reports: list[ParallelReport] = []
    _listeners[id(reports)] = reports
    try:
        yield reports
    finally:
        del _listeners[id(reports)]


def publish(report: ParallelReport) -> None:
    for reports in list(_listeners.values()):
        reports.append(report)
