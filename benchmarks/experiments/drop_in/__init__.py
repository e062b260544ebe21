"""Scripts that were written for `nn.LSTM`, run with `LSWM` or `nn.GRU` in its place.

A task's `run` gets the layer's class, and builds it with `nn.LSTM`'s arguments. Nothing else
differs between the layers: not the learning rate, and not the data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import nn

from benchmarks import records
from benchmarks.experiments.drop_in import (
    cue,
    images,
    next_byte,
    scales,
    sines,
    spaces,
    translation,
    words,
)
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import with_interval
from lswm_kernels import LSWM

SEEDS = 3
LAYERS = {"LSWM": LSWM, "LSTM": nn.LSTM, "GRU": nn.GRU}


class Task(NamedTuple):
    run: Callable[..., Measurements]  # takes the settings and the layer
    key: str  # the measurement that the table shows
    meaning: str
    form: str


def _plain_bytes(sizes: tuple[int, int, int], steps: int, lr: float) -> Task:
    return Task(partial(next_byte.run_plain, sizes=sizes, steps=steps, lr=lr), *_BITS)


_BITS, _NATS = ("test", "bits", ".2f"), ("loss", "nats", ".2f")
TASKS = {
    **{
        f"Bytes, depth {depth}": Task(partial(next_byte.run_tuned, depth=depth), *_BITS)
        for depth in (1, 2, 4, 8)
    },
    "Plain bytes, 48 → 96": _plain_bytes((48, 96, 1), 300, 3e-3),
    "Plain bytes, 64, depth 2": _plain_bytes((64, 64, 2), 300, 3e-3),
    "Plain bytes, 384": _plain_bytes((384, 384, 1), 150, 2e-3),
    "Plain bytes, 256, hot": _plain_bytes((256, 256, 1), 200, 1e-2),
    "Phonemes": Task(partial(translation.run_phonemes, scaled=True), *_NATS),
    "Phonemes, unscaled": Task(partial(translation.run_phonemes, scaled=False), *_NATS),
    "Images": Task(images.run_rows, *_NATS),
    "Words": Task(words.run, "perplexity", "perplexity", ".1f"),
    "Sine waves": Task(sines.run, "log_mse", "log₁₀ MSE", ".1f"),
    **{
        f"Input {mean} ± {std}": Task(
            partial(scales.run, std=std, mean=mean), "accuracy", "accuracy", ".1%"
        )
        for std, mean in scales.STD_AND_MEAN
    },
    "Cue": Task(cue.run, "reward", "reward", ".2f"),
    # These were chosen after the defaults were fixed. Do not tune on them.
    "Unseen: pixels, 512": Task(images.run_next_pixel, *_NATS),
    "Unseen: dates": Task(translation.run_dates, *_NATS),
    "Unseen: spaces": Task(spaces.run, *_NATS),
}


def variants(settings: Settings) -> Variants:
    return {
        f"{name}, {layer}": partial(task.run, settings, kind)
        for name, task in TASKS.items()
        for layer, kind in LAYERS.items()
    }


def tables(runs: Runs) -> str:
    rows = []
    for name, task in TASKS.items():
        scores = [[run[task.key] for run in runs.get(f"{name}, {layer}", [])] for layer in LAYERS]
        if any(scores):
            cells = [with_interval(seeds, task.form) if seeds else "" for seeds in scores]
            rows.append([name, task.meaning, *cells])
    return records.table(["Task", "Measure", *LAYERS], rows)


def figures(runs: Runs) -> dict[str, Figure]:
    return {}
