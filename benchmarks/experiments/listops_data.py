"""ListOps (Nangia and Bowman, arXiv 1804.06028), generated at the Long Range Arena's sizes.

An expression is a digit, or an operator applied to 2 to 10 expressions, such as
[MAX 4 3 [MIN 2 3 ] 1 0 ]. Its value is its label. Tokens 0 to 9 are the digits.
"""

import functools
import random
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.experiments.training import Batch

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "MIN": min,
    "MAX": max,
    "MED": lambda values: int(statistics.median(values)),
    "SM": lambda values: sum(values) % 10,
}
DIGITS = 10
CLOSE = DIGITS + len(OPERATORS)
PADDING, VOCABULARY = CLOSE + 1, CLOSE + 2
SHORTEST, LONGEST = 500, 2000
DEEPEST, MOST_ARGUMENTS, OPERATOR_CHANCE = 10, 10, 0.25
_FUNCTIONS = list(OPERATORS.values())


def _append_operation(tokens: bytearray, depth: int, draw: Callable[[], float]) -> int:
    operator, values = int(draw() * len(OPERATORS)), []
    tokens.append(DIGITS + operator)
    for _ in range(2 + int(draw() * (MOST_ARGUMENTS - 1))):
        # Past LONGEST the expression will be discarded, so it need not grow any further.
        if depth + 1 < DEEPEST and draw() < OPERATOR_CHANCE and len(tokens) <= LONGEST:
            values.append(_append_operation(tokens, depth + 1, draw))
        else:
            values.append(int(draw() * DIGITS))
            tokens.append(values[-1])
    tokens.append(CLOSE)
    return _FUNCTIONS[operator](values)


@functools.cache
def generate(count: int, split: str) -> Batch:
    """Padded tokens [count, LONGEST] as bytes, and labels. A split is the same in every run."""
    draw, rows, labels = random.Random(split).random, bytearray(), []
    while len(labels) < count:
        label = _append_operation(tokens := bytearray(), 1, draw)
        if SHORTEST <= len(tokens) <= LONGEST:
            rows += tokens.ljust(LONGEST, bytes([PADDING]))
            labels.append(label)
    return torch.frombuffer(rows, dtype=torch.uint8).view(count, LONGEST), torch.tensor(labels)


def lengths(tokens: Tensor) -> Tensor:
    return (tokens != PADDING).sum(1)


def similar_lengths(data: Batch, size: int, generator: torch.Generator) -> Iterator[Batch]:
    """One epoch, in batches whose rows need little padding."""
    (tokens, labels), sizes = data, lengths(data[0])
    jitter = 50 * torch.rand(len(sizes), generator=generator)  # so that each epoch's batches differ
    batches = (sizes + jitter).argsort().split(size)
    for index in torch.randperm(len(batches), generator=generator):
        rows = batches[index]
        yield tokens[rows, : sizes[rows].max()].long(), labels[rows]
