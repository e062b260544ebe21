"""Five kinds of script that were written for `nn.LSTM`, run with `LSWM` in its place.

A task's `run` gets the layer's class, and builds it with `nn.LSTM`'s arguments. Nothing else
differs between the two: not the learning rate, and not the data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import nn

from benchmarks import records
from benchmarks.experiments.drop_in import cue, depth, scales, sines, words
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import with_interval
from lswm_kernels import LSWM

SEEDS = 3
LAYERS = {"LSWM": LSWM, "LSTM": nn.LSTM}


class Task(NamedTuple):
    run: Callable[..., Measurements]  # takes the settings and the layer
    key: str  # the measurement that the table shows
    meaning: str
    form: str


TASKS = {
    **{
        f"Bytes, depth {layers}": Task(partial(depth.run, depth=layers), "test", "bits", ".2f")
        for layers in depth.DEPTHS
    },
    "Words": Task(words.run, "perplexity", "perplexity", ".1f"),
    "Sine waves": Task(sines.run, "mse", "MSE", ".0e"),
    **{
        f"Input {mean} ± {std}": Task(
            partial(scales.run, std=std, mean=mean), "accuracy", "accuracy", ".1%"
        )
        for std, mean in scales.STD_AND_MEAN
    },
    "Cue": Task(cue.run, "reward", "reward", ".2f"),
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
