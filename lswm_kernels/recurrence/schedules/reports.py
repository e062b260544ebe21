"""How a user finds out what `parallel` did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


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
