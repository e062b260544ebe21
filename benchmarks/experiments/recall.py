"""H3Conv on associative recall and the induction head, the in-context tasks of the H3 paper."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks import records
from benchmarks.experiments.conv_blocks import Blocks
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels, with_interval
from benchmarks.experiments.training import (
    Batch,
    Recipe,
    data_generator,
    evaluate,
    parameter_count,
    shuffled_epochs,
    train,
)
from lswm_kernels import H3Conv

SEEDS = 3
VOCABULARY, SYMBOLS, MARKER = 20, 18, 18
WIDTH, DEPTH, ROWS = 32, 2, 32
TARGET = 0.97
_CHECKPOINTS = 10
_UNKNOWABLE = -100  # a target that cross_entropy ignores

Task = Callable[[int, torch.Generator], Batch]


def associative_recall(rows: int, generator: torch.Generator) -> Batch:
    """20 key-value pairs from a fresh table, the marker, and one of those keys again.

    Every key that has come before asks for its value; tests score the last one only.
    """
    kinds, pairs = SYMBOLS // 2, 20
    table = torch.randint(kinds, SYMBOLS, (rows, kinds), generator=generator)
    keys = torch.randint(kinds, (rows, pairs), generator=generator)
    query = keys.gather(1, torch.randint(pairs, (rows, 1), generator=generator))
    values = table.gather(1, keys)
    listing = torch.stack([keys, values], 2).flatten(1)
    tokens = torch.cat([listing, torch.full_like(query, MARKER), query], 1)
    repeated = (keys[:, :, None] == keys[:, None]).tril(-1).any(2)
    targets = torch.full_like(tokens, _UNKNOWABLE)
    targets[:, : 2 * pairs : 2] = values.where(repeated, _UNKNOWABLE)
    targets[:, -1:] = table.gather(1, query)
    return tokens, targets


def induction_head(rows: int, generator: torch.Generator) -> Batch:
    """30 tokens with the marker somewhere, then the marker again: name the token that followed."""
    length = 30
    tokens = torch.randint(SYMBOLS, (rows, length + 1), generator=generator)
    place = torch.randint(length - 1, (rows, 1), generator=generator)
    tokens.scatter_(1, place, MARKER)[:, -1] = MARKER
    targets = torch.full_like(tokens, _UNKNOWABLE)
    targets[:, -1:] = tokens.gather(1, place + 1)
    return tokens, targets


TASKS: dict[str, Task] = {"associative recall": associative_recall, "induction": induction_head}


class LastPosition(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, -1]


def variants(settings: Settings) -> Variants:
    def variant(task: str, head_dim: int, steps: int, lr: float, kernel_lr: float) -> Variants:
        recipe = Recipe(settings.budget(steps, 2), lr, kernel_lr=kernel_lr, weight_decay=0.1)
        run = partial(_run, settings, TASKS[task], head_dim, recipe)
        return {f"{task}, head_dim={head_dim}": run}

    return {
        **variant("associative recall", head_dim=4, steps=900, lr=2e-2, kernel_lr=5e-3),
        **variant("associative recall", head_dim=1, steps=900, lr=2e-2, kernel_lr=2e-2),
        **variant("induction", head_dim=1, steps=1200, lr=3e-3, kernel_lr=3e-2),
    }


def _run(settings: Settings, task: Task, head_dim: int, recipe: Recipe) -> Measurements:
    tokens, targets = task(settings.size(5000, 64), data_generator())
    layer = partial(H3Conv, WIDTH, tokens.shape[1], head_dim=head_dim, squash=0.001)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), Blocks(WIDTH, DEPTH, layer), nn.Linear(WIDTH, VOCABULARY)
    ).to(settings.device)

    def accuracy(held_out: Batch) -> float:
        questions, answers = held_out
        return evaluate(
            nn.Sequential(model, LastPosition()), [(questions, answers[:, -1])]
        ).accuracy

    rows = settings.size(500, 8)
    validation, curve = task(rows, data_generator("validation")), {}
    counter = itertools.count(1)

    def validate(_: object) -> None:
        if (step := next(counter)) % max(1, recipe.budget // _CHECKPOINTS) == 0:
            curve[step] = accuracy(validation)

    train(model, shuffled_epochs(tokens, targets, ROWS), recipe, validate)
    return {
        "parameters": parameter_count(model),
        "validation": curve,
        "test": accuracy(task(rows, data_generator("test"))),
    }


def tables(runs: Runs) -> str:
    rows = [
        [
            variant,
            f"{seeds[0]['parameters']:,}",
            with_interval([run["test"] for run in seeds]),
            f"{sum(run['test'] > TARGET for run in seeds)} of {len(seeds)}",
        ]
        for variant, seeds in runs.items()
    ]
    return records.table(["Task", "Parameters", "Test accuracy", f"Seeds above {TARGET:.0%}"], rows)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, axes = panels(len(TASKS), sharey=True)
    for panel, task in zip(axes, TASKS, strict=True):
        panel.axhline(TARGET, color="0.5", linestyle=":", label=f"{TARGET:.0%}")
        for index, (variant, seeds) in enumerate(runs.items()):
            for run in seeds if variant.startswith(task) else ():
                steps, accuracies = zip(*run["validation"].items(), strict=True)
                label = variant.removeprefix(f"{task}, ") if run["seed"] == 0 else None
                panel.plot([int(step) for step in steps], accuracies, f"C{index}", label=label)
        panel.legend(loc="lower right")
        panel.set(title=task, xlabel="step", ylim=(0, 1.02))
    axes[0].set_ylabel("validation accuracy, each seed")
    return {"recall": figure}
