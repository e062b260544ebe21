"""The needle with no recipe: plain Adam, one length at a time, and the needle far from the end."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks import records
from benchmarks.experiments.needle import NEEDLES, VOCABULARY, Curriculum, chrono_lstm, haystacks
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import with_interval
from benchmarks.experiments.training import (
    Batch,
    data_generator,
    evaluate,
    in_batches,
    plain_adam,
    train,
)
from lswm_kernels import LSWMEncoder

SEEDS = 10
WIDTH, ROWS, LONGEST, TEST_LENGTH, SOLVED = 64, 32, 2048, 2003, 0.95


def early_needles(rows: int, length: int, generator: torch.Generator) -> Batch:
    """Each needle is in the first quarter of its row."""
    return haystacks(torch.randint(length // 4, (rows,), generator=generator), length, generator)


def variants(settings: Settings) -> Variants:
    long_memory = partial(LSWMEncoder, VOCABULARY, WIDTH, init="long_memory")
    return {
        "LSWM, long_memory": partial(_run, settings, long_memory),
        "LSTM, chrono": partial(_run, settings, partial(chrono_lstm, WIDTH, LONGEST)),
    }


def _run(settings: Settings, encoder: Callable[[], nn.Module]) -> Measurements:
    model = nn.Sequential(encoder(), nn.Linear(WIDTH, NEEDLES)).to(settings.device)
    curriculum, generator = Curriculum(2 * LONGEST), data_generator()

    def until_the_longest_is_learned() -> Iterator[Batch]:
        while curriculum.limit <= LONGEST:
            yield early_needles(ROWS, curriculum.limit, generator)

    recipe = plain_adam(settings.budget(600, 3), 3e-3)
    history = train(model, until_the_longest_is_learned(), recipe, curriculum.observe)
    test = early_needles(settings.size(500, 4), TEST_LENGTH, data_generator("test"))
    return {"steps": len(history), "accuracy": evaluate(model, in_batches(*test, 50)).accuracy}


def tables(runs: Runs) -> str:
    rows = [
        [
            variant,
            with_interval([run["steps"] for run in seeds], ".0f"),
            with_interval([run["accuracy"] for run in seeds]),
            f"{sum(run['accuracy'] >= SOLVED for run in seeds)} of {len(seeds)}",
        ]
        for variant, seeds in runs.items()
    ]
    header = ["Model", "Steps", f"{TEST_LENGTH:,} tokens", f"Seeds at {SOLVED:.0%}"]
    return records.table(header, rows)


def figures(runs: Runs) -> dict[str, Figure]:
    return {}
