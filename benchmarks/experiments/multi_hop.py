"""The LSWM article's multi-hop comparison, on a reconstruction of its unpublished task.

A chain is pairs of (one of three entities, ARROW) with one more entity inserted halfway, then a
last entity and a query. One query asks for the inserted entity, the other for (last + 5) mod 15.
Unlike the article's test, whose answers are fixed, it draws both entities anew for each chain.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks import records
from benchmarks.experiments.lswm1 import LSWM1Encoder
from benchmarks.experiments.rivals import TorchEncoder, default_encoder
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels, plot_accuracy_by_length, with_interval
from benchmarks.experiments.training import (
    Batch,
    Recipe,
    data_generator,
    evaluate,
    parameter_count,
    train,
)
from lswm_kernels import LSWMEncoder

SEEDS = 10
ENTITIES, LINKED_ENTITIES, HOP = 15, 3, 5
ARROW, INSERTED, LAST, VOCABULARY = 15, 16, 17, 18
QUERIES = {"inserted": INSERTED, "last": LAST}
FEWEST_TRAINING_PAIRS, MOST_TRAINING_PAIRS = 2, 12
TEST_PAIRS = (12, 25, 50, 200, 1000)
ROWS = 32

# Each encoder's width brings it nearest to the article's 101,632 parameters. Its learning rate is
# the better of 3e-3 and 1e-2 on validation chains of the training lengths. The default init takes
# the published one's.
MODELS: dict[str, tuple[Callable[[int, int], nn.Module], int, float]] = {
    "LSWM, default": (default_encoder, 128, 3e-3),
    "LSWM, published": (LSWMEncoder, 128, 3e-3),
    "LSWM 1.0": (partial(LSWM1Encoder, lwm=True), 156, 1e-2),
    "LSWM 1.0, no LWM": (partial(LSWM1Encoder, lwm=False), 156, 1e-2),
    "GRU": (partial(TorchEncoder, nn.GRU), 128, 1e-2),
    "LSTM": (partial(TorchEncoder, nn.LSTM), 111, 3e-3),
}


def chains(queries: Tensor, pairs: int, generator: torch.Generator) -> Batch:
    """One chain of 2 · pairs + 3 tokens for each query token."""
    rows = len(queries)
    links = torch.randint(LINKED_ENTITIES, (rows, 2 * pairs), generator=generator)
    links[:, 1::2] = ARROW
    before, after = links.tensor_split([2 * (pairs // 2)], 1)
    inserted, last = torch.randint(ENTITIES, (2, rows), generator=generator)
    tokens = torch.column_stack([before, inserted, after, last, queries])
    return tokens, torch.where(queries == INSERTED, inserted, (last + HOP) % ENTITIES)


def short_chains(generator: torch.Generator) -> Iterator[Batch]:
    queries = torch.tensor([INSERTED, LAST]).repeat(ROWS // 2)
    while True:
        span = (FEWEST_TRAINING_PAIRS, MOST_TRAINING_PAIRS + 1)
        yield chains(queries, int(torch.randint(*span, (), generator=generator)), generator)


def variants(settings: Settings) -> Variants:
    return {name: partial(_run, settings, *model) for name, model in MODELS.items()}


def _run(
    settings: Settings, kind: Callable[[int, int], nn.Module], width: int, lr: float
) -> Measurements:
    encoder = kind(VOCABULARY, width)
    model = nn.Sequential(encoder, nn.Linear(width, ENTITIES)).to(settings.device)
    history = train(model, short_chains(data_generator()), Recipe(settings.budget(300, 3), lr))
    measurements = {"parameters": parameter_count(encoder), "seconds": history[-1].cpu_seconds}
    generator, rows = data_generator("test"), settings.size(64, 4)
    for name, query in QUERIES.items():
        measurements[name] = {}
        for pairs in TEST_PAIRS[: settings.size(len(TEST_PAIRS), 2)]:
            tokens, answers = chains(torch.full((rows,), query), pairs, generator)
            score = evaluate(model, [(tokens, answers)])
            measurements[name][tokens.shape[1]] = score.accuracy
    return measurements


def tables(runs: Runs) -> str:
    first = next(iter(runs.values()))[0]
    shortest, *_, longest = first["inserted"]
    columns = [("inserted", shortest), ("inserted", longest), ("last", longest)]
    header = [f"{query.capitalize()}, {int(length):,} tokens" for query, length in columns]
    rows = [
        [variant, *(with_interval([run[query][n] for run in seeds]) for query, n in columns)]
        for variant, seeds in runs.items()
    ]
    return records.table(["Model", *header], rows)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, axes = panels(2, sharey=True)
    titles = ("Query 1: the inserted entity", "Query 2: the last entity + 5")
    for panel, query, title in zip(axes, QUERIES, titles, strict=True):
        plot_accuracy_by_length(panel, runs, query, chance=1 / ENTITIES)
        panel.set_title(title)
        panel.label_outer()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return {"multi-hop": figure}
