"""Statistics over seeds, and the figures' common look."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import records
from benchmarks.experiments.settings import Runs

_RESAMPLES = 10_000


def mean_and_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% percentile bootstrap interval.

    Unlike Student's interval it stays within the data, where accuracies pile up at chance or 100%.
    For three values it is their range.
    """
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return statistics.fmean(values), float(low), float(high)


def with_interval(values: Sequence[float], form: str = ".1%") -> str:
    mean, low, high = (format(value, form) for value in mean_and_interval(values))
    return mean if low == high else f"{mean} ({low.rstrip('%')}–{high.rstrip('%')})"


def table_of_kernels(runs: Runs, columns: dict[str, str]) -> str:
    """A row for each variant of a convolution. `columns` holds a title for each key of a run."""
    rows = [
        [
            variant,
            f"{seeds[0]['parameters']:,}",
            *(with_interval([run[key] for run in seeds]) for key in columns),
        ]
        for variant, seeds in runs.items()
    ]
    return records.table(["Kernels", "Parameters", *columns.values()], rows)


def panels(columns: int = 1, rows: int = 1, **sharing: Any) -> tuple[Figure, Any]:
    """A figure and its axes, as `pyplot.subplots` gives them, but needing no display."""
    figure = Figure((min(11, 2 + 4 * columns), 0.4 + 3.4 * math.sqrt(rows)), layout="constrained")
    axes = figure.subplots(rows, columns, **sharing)
    for panel in figure.axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_accuracy_by_length(panel: Axes, runs: Runs, key: str, chance: float) -> None:
    """Each variant's mean and interval, where a run's `key` holds {length: accuracy}."""
    for variant, seeds in runs.items():
        accuracies = {int(n): [run[key][n] for run in seeds] for n in seeds[0][key]}
        mean, low, high = 100 * np.transpose([mean_and_interval(a) for a in accuracies.values()])
        (line,) = panel.semilogx(list(accuracies), mean, marker=".", label=variant)
        panel.fill_between(list(accuracies), low, high, color=line.get_color(), alpha=0.15, lw=0)
        panel.set_xticks(list(accuracies), [f"{length:,}" for length in accuracies])
    panel.axhline(100 * chance, color="gray", linestyle=":", label="chance")
    panel.set(xlabel="tokens", ylabel="test accuracy, %", ylim=(0, 103))
    panel.minorticks_off()
