"""ListOps at 500 to 2,000 tokens with a two-channel LongConv: plain kernels against Squash."""

import itertools
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.experiments import listops_data
from benchmarks.experiments.conv_blocks import Blocks
from benchmarks.experiments.listops_data import DIGITS, LONGEST, VOCABULARY, similar_lengths
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels, table_of_kernels
from benchmarks.experiments.training import (
    Batch,
    Recipe,
    data_generator,
    evaluate,
    parameter_count,
    train,
)
from lswm_kernels import LongConv

SEEDS = 2
SQUASHES = {"plain": 0.0, "Squash": 0.002}
_CHECKPOINTS = 8


class Size(NamedTuple):
    width: int
    depth: int
    examples: int
    rows: int  # in a batch
    steps: int
    kernel_lr: float
    kernel_dropout: float


SMALL = Size(
    width=24, depth=2, examples=24_000, rows=16, steps=2000, kernel_lr=1e-3, kernel_dropout=0.0
)


class Classifier(nn.Module):
    def __init__(self, size: Size, squash: float) -> None:
        super().__init__()
        options = {"squash": squash, "kernel_dropout": size.kernel_dropout}
        layer = partial(LongConv, size.width, LONGEST, channels=2, bidirectional=True, **options)
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.blocks = Blocks(size.width, size.depth, layer)
        self.head = nn.Linear(2 * size.width, DIGITS)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = listops_data.lengths(tokens)
        mean = (tokens != listops_data.PADDING) / lengths[:, None]
        x = self.blocks(self.embedding(tokens), lengths)
        # From the mean alone, a short run does not even learn to find the outermost operator.
        return self.head(torch.cat([x[:, 0], (mean[:, None] @ x)[:, 0]], 1))


def variants(settings: Settings, size: Size = SMALL) -> Variants:
    return {name: partial(_run, settings, size, squash) for name, squash in SQUASHES.items()}


def _run(settings: Settings, size: Size, squash: float) -> Measurements:
    training, validation, test = (
        listops_data.generate(settings.size(count, 4), split)
        for split, count in (("training", size.examples), ("validation", 500), ("test", 2000))
    )
    model, rows = Classifier(size, squash).to(settings.device), settings.size(size.rows, 2)
    recipe = Recipe(
        settings.budget(size.steps, 2), 1e-2, kernel_lr=size.kernel_lr, weight_decay=0.05
    )
    curve, counter, order = {}, itertools.count(1), data_generator()

    def accuracy(data: Batch) -> float:
        return evaluate(model, similar_lengths(data, rows, torch.Generator())).accuracy

    def validate(_: object) -> None:
        if (step := next(counter)) % max(1, recipe.budget // _CHECKPOINTS) == 0:
            curve[step] = accuracy(validation)

    epochs = (similar_lengths(training, rows, order) for _ in itertools.count())
    history = train(model, itertools.chain.from_iterable(epochs), recipe, validate)
    last = history[-max(1, len(history) // 10) :]
    taps = torch.cat([torch.cat(layer.conv.taps()) for layer in model.eval().blocks.layers])
    return {
        "parameters": parameter_count(model),
        "training": sum(step.accuracy for step in last) / len(last),
        "validation": curve,
        "test": accuracy(test),
        "first_token": _first_token_accuracy(training, test),
        "zero_taps": (taps == 0).float().mean().item(),
        "tokens_a_cpu_second": history[-1].tokens / history[-1].cpu_seconds,
    }


def _first_token_accuracy(training: Batch, test: Batch) -> float:
    """The baseline that names the commonest value of the outermost operator."""
    pairs = training[0][:, 0].long() * DIGITS + training[1]
    guesses = pairs.bincount(minlength=VOCABULARY * DIGITS).view(-1, DIGITS).argmax(1)
    return (guesses[test[0][:, 0].long()] == test[1]).float().mean().item()


def tables(runs: Runs) -> str:
    columns = {
        "training": "Accuracy in the last tenth of training",
        "test": "Test accuracy",
        "first_token": "From the first token alone",
        "zero_taps": "Taps at zero",
    }
    return table_of_kernels(runs, columns)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, panel = panels()
    for index, (variant, seeds) in enumerate(runs.items()):
        for run in seeds:
            steps, accuracies = zip(*run["validation"].items(), strict=True)
            label = variant if run["seed"] == 0 else None
            panel.plot([int(step) for step in steps], accuracies, f"C{index}", label=label)
    panel.set(xlabel="step", ylabel="validation accuracy, each seed", ylim=(0, 0.7))
    panel.legend(loc="lower right")
    return {"listops": figure}
