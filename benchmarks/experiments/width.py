"""Text loss against parameters, for one layer of several widths, with and without heads."""

import statistics
from collections import defaultdict
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter
from torch import nn

from benchmarks import records
from benchmarks.experiments.language import held_out_bits, load_text, training_batches
from benchmarks.experiments.rivals import OutputsOf
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels
from benchmarks.experiments.training import Recipe, parameter_count, train
from lswm_kernels.cli.models import ByteModel

SEEDS = 2
ROWS, CONTEXT, HEAD_WIDTH = 16, 64, 32
DEFAULT, PUBLISHED, LSTM = "LSWM, default", "LSWM, published", "LSTM"
HEADS = f"LSWM, published, heads of {HEAD_WIDTH}"
WIDTHS = {
    DEFAULT: (32, 64, 128, 256),
    PUBLISHED: (32, 64, 128, 256),
    HEADS: (64, 128, 256),
    LSTM: (32, 64, 128, 256),
}
# These diverge at the learning rate that the others' rule gives them.
LOWER_RATES = {(DEFAULT, 256): 3e-3, (PUBLISHED, 256): 3e-3}


def variants(settings: Settings) -> Variants:
    return {
        f"{family}, width {width}": partial(_run, settings, family, width)
        for family, widths in WIDTHS.items()
        for width in widths
    }


def _run(settings: Settings, family: str, width: int) -> Measurements:
    text = load_text(settings, CONTEXT)
    heads = width // HEAD_WIDTH if family == HEADS else 1
    options = {} if family == DEFAULT else {"init": "published", "input_limit": None}
    model = ByteModel("lswm", width, 1, CONTEXT, heads=heads, **options)
    if family == LSTM:
        model.body = OutputsOf(nn.LSTM(width, width, batch_first=True))
    lr = LOWER_RATES.get((family, width), 0.02 * (32 * heads / width) ** 0.5)
    recipe = Recipe(settings.budget(1000, 2), lr)
    history = train(model.to(settings.device), training_batches(text, ROWS), recipe)
    return {
        "family": family,
        "width": width,
        "parameters": parameter_count(model),
        "recurrent_parameters": parameter_count(model.body),
        "seconds": history[-1].cpu_seconds,
        **held_out_bits(model, text, settings),
    }


def _families(runs: Runs) -> dict[str, dict[int, list[Measurements]]]:
    families = defaultdict(dict)
    for seeds in runs.values():
        families[seeds[0]["family"]][seeds[0]["width"]] = seeds
    return families


def _bits(seeds: list[Measurements]) -> float:
    return statistics.fmean(run["test"] for run in seeds)


def tables(runs: Runs) -> str:
    widths = WIDTHS[DEFAULT]
    rows = [
        [family, *(f"{_bits(results[w]):.2f}" if w in results else "" for w in widths)]
        for family, results in _families(runs).items()
    ]
    return records.table(["Layer", *(f"Width {width}" for width in widths)], rows)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, axes = panels(2, sharey=True)
    counts = {"parameters": "all parameters", "recurrent_parameters": "parameters in the layer"}
    for panel, (count, label) in zip(axes, counts.items(), strict=True):
        for family, results in _families(runs).items():
            sizes = [seeds[0][count] for seeds in results.values()]
            bits = [_bits(seeds) for seeds in results.values()]
            panel.loglog(sizes, bits, marker="o", markersize=4, label=family)
        panel.set_xlabel(label)
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.yaxis.set_major_formatter(FormatStrFormatter("%.2f"))
        panel.yaxis.set_minor_formatter(FormatStrFormatter("%.2f"))
    axes[0].set_ylabel("test loss, bits per byte")
    axes[0].legend(frameon=False)
    return {"width": figure}
