"""Needle recall: name the one token, of eight kinds, that is hidden in a long run of noise."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks import records
from benchmarks.experiments.rivals import TorchEncoder, chrono_init, default_encoder
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels, plot_accuracy_by_length, with_interval
from benchmarks.experiments.training import (
    Batch,
    Recipe,
    Step,
    data_generator,
    evaluate,
    in_batches,
    parameter_count,
    train,
)
from lswm_kernels import LSWMEncoder

SEEDS = 10
NEEDLES, VOCABULARY = 8, 16  # the other tokens are noise
WIDTH = 32
SHORTEST, LONGEST = 8, 16_384
TEST_ROWS = {128: 200, 512: 200, 2003: 1000, 16_384: 200, 32_768: 50}  # by length
HEADLINE_LENGTHS, SOLVED = ("2003", "16384"), 0.99


def haystacks(places: Tensor, length: int, generator: torch.Generator) -> Batch:
    """One row for each place, with its needle there."""
    rows = len(places)
    tokens = torch.randint(NEEDLES, VOCABULARY, (rows, length), generator=generator)
    needles = torch.randint(NEEDLES, (rows,), generator=generator)
    tokens[torch.arange(rows), places] = needles
    return tokens, needles


class Curriculum:
    """Batches of a length, `limit`, which doubles whenever the running accuracy passes 97%."""

    def __init__(self, longest: int = LONGEST) -> None:
        self.limit, self.longest, self.accuracy = SHORTEST, longest, 0.0
        self.tokens_to_reach = {SHORTEST: 0}

    def __iter__(self) -> Iterator[Batch]:
        generator = data_generator()
        while True:
            rows = min(32, max(8, 32_768 // self.limit))
            places = torch.randint(self.limit, (rows,), generator=generator)
            yield haystacks(places, self.limit, generator)

    def observe(self, step: Step) -> None:
        self.accuracy += 0.3 * (step.accuracy - self.accuracy)
        if self.accuracy > 0.97 and self.limit < self.longest:
            self.limit, self.accuracy = 2 * self.limit, 0.0
            self.tokens_to_reach[self.limit] = step.tokens


def variants(settings: Settings) -> Variants:
    lswm = partial(LSWMEncoder, VOCABULARY, WIDTH)
    long_memory = partial(lswm, init="long_memory")
    default = partial(default_encoder, VOCABULARY, WIDTH)
    # The learning rate, and the embedding's, were chosen on validation data. The default init takes
    # the published one's.
    return {
        "LSWM, long_memory": partial(_run, settings, long_memory, 3e-3, 0.2, tokens=10_000_000),
        "LSWM, default": partial(_run, settings, default, 0.01, 0.01),
        "LSWM, published": partial(_run, settings, lswm, 0.01, 0.01),
        "LSTM, chrono": partial(_run, settings, chrono_lstm, 0.01, 0.2),
    }


def chrono_lstm(width: int = WIDTH, longest_memory: int = LONGEST) -> nn.Module:
    encoder = TorchEncoder(nn.LSTM, VOCABULARY, width)
    chrono_init(encoder.rnn, longest_memory)
    return encoder


def _run(
    settings: Settings,
    encoder: Callable[[], nn.Module],
    lr: float,
    embedding_lr: float,
    tokens: int = 5_000_000,
) -> Measurements:
    model = nn.Sequential(encoder(), nn.Linear(WIDTH, NEEDLES)).to(settings.device)
    curriculum, tokens = Curriculum(), settings.budget(tokens, 5_000)
    recipe = Recipe(tokens, lr, unit="token", embedding_lr=embedding_lr, betas=(0.9, 0.95))
    history = train(model, curriculum, recipe, curriculum.observe)
    lengths = list(TEST_ROWS)[: settings.size(len(TEST_ROWS), 3)]
    tests = {n: _test(model, n, settings.size(TEST_ROWS[n], 5)) for n in lengths}
    return {
        "parameters": parameter_count(model),
        "steps": len(history),
        "tokens": history[-1].tokens,
        "seconds": history[-1].cpu_seconds,
        "tokens_to_reach": curriculum.tokens_to_reach,
        "accuracy": {length: anywhere for length, (anywhere, _) in tests.items()},
        "far_accuracy": {length: far for length, (_, far) in tests.items()},
    }


def _test(model: nn.Module, length: int, rows: int) -> tuple[float, float]:
    """Accuracy on needles spread from the first token to the last, and on the earliest fifth."""
    places = torch.linspace(0, length - 1, rows).long()
    tokens, needles = haystacks(places, length, data_generator("test"))
    fifths = [
        evaluate(model, in_batches(*fifth, 40)).accuracy
        for fifth in in_batches(tokens, needles, rows // 5)
    ]
    return round(statistics.fmean(fifths), 6), fifths[0]


def tables(runs: Runs) -> str:
    lengths = [n for n in HEADLINE_LENGTHS if n in next(iter(runs.values()))[0]["accuracy"]]

    def cells(seeds: list[Measurements], length: str) -> list[str]:
        accuracies = [run["accuracy"][length] for run in seeds]
        solved = sum(accuracy >= SOLVED for accuracy in accuracies)
        return [with_interval(accuracies), f"{solved} of {len(seeds)}"]

    header = [title for n in lengths for title in (f"{int(n):,} tokens", f"Seeds at {SOLVED:.0%}")]
    rows = [
        [variant, *(cell for length in lengths for cell in cells(seeds, length))]
        for variant, seeds in runs.items()
    ]
    return records.table(["Model", *header], rows)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, (accuracy, progress) = panels(2)
    plot_accuracy_by_length(accuracy, runs, "accuracy", chance=1 / NEEDLES)
    accuracy.set_title("After training")
    accuracy.tick_params("x", labelrotation=30)
    for index, seeds in enumerate(runs.values()):
        for run in seeds:
            limits = [int(limit) for limit in run["tokens_to_reach"]]
            millions = [
                tokens / 1e6 for tokens in (*run["tokens_to_reach"].values(), run["tokens"])
            ]
            progress.step(millions, [*limits, limits[-1]], f"C{index}", where="post", alpha=0.4)
    progress.set_yscale("log", base=2)
    progress.yaxis.set_major_formatter("{x:,.0f}")
    progress.set(title="The curriculum, seed by seed", xlabel="training tokens, millions")
    progress.set_ylabel("length limit")
    figure.legend(*accuracy.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return {"needle": figure}
