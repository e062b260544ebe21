"""Same learning, less time: the fused and the reference path, from one seed, on text."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks import records
from benchmarks.experiments.language import BITS_PER_NAT, held_out_bits, load_text, training_batches
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels
from benchmarks.experiments.training import Recipe, train
from lswm_kernels.cli.models import ByteModel

SEEDS = 1
WIDTH = 128
# kind, rows, context, learning rate
MODELS = {"LSWM": ("lswm", 16, 128, 4e-3), "LongConv": ("longconv", 4, 1024, 1e-2)}
BACKENDS = {"fused": None, "reference": "reference"}


def variants(settings: Settings) -> Variants:
    return {
        f"{name}, {path}": partial(_run, settings, *model, backend)
        for name, model in MODELS.items()
        for path, backend in BACKENDS.items()
    }


def _run(
    settings: Settings, kind: str, rows: int, context: int, lr: float, backend: str | None
) -> Measurements:
    context = settings.size(context, 32)
    text = load_text(settings, context)
    # A first, discarded model keeps compilation and the allocator's growth off the clock.
    for steps in (2, settings.budget(200, 10)):
        model = ByteModel(kind, WIDTH, 1, context, backend=backend).to(settings.device)
        history = train(model, training_batches(text, rows), Recipe(steps, lr, kernel_lr=lr))
    # CPU time, unlike wall time, leaves out what other programs take.
    on_cpu = settings.device.type == "cpu"
    return {
        "test": held_out_bits(model, text, settings)["test"],
        "bits": [step.loss * BITS_PER_NAT for step in history],
        "seconds": [round(step.cpu_seconds if on_cpu else step.seconds, 4) for step in history],
    }


def _pairs(runs: Runs) -> Iterator[tuple[str, Measurements, Measurements]]:
    for name in MODELS:
        if all(f"{name}, {path}" in runs for path in BACKENDS):
            yield name, runs[f"{name}, fused"][0], runs[f"{name}, reference"][0]


def loss_gaps(fused: Measurements, reference: Measurements) -> np.ndarray:
    return np.abs(np.subtract(fused["bits"], reference["bits"]))


def tables(runs: Runs) -> str:
    header = [
        "Layer",
        "Test bits per byte, fused / reference",
        "Largest gap between the curves, bits",
        "Seconds, fused / reference",
        "Speed-up",
    ]
    rows = [
        [
            name,
            f"{fused['test']:.5f} / {reference['test']:.5f}",
            f"{loss_gaps(fused, reference).max():.0e}",
            f"{fused['seconds'][-1]:.1f} / {reference['seconds'][-1]:.1f}",
            f"{reference['seconds'][-1] / fused['seconds'][-1]:.2f}",
        ]
        for name, fused, reference in _pairs(runs)
    ]
    return records.table(header, rows)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, (*by_time, by_step) = panels(len(MODELS) + 1)
    for panel, (name, fused, reference) in zip(by_time, _pairs(runs), strict=False):
        for path, run in (("fused", fused), ("reference", reference)):
            panel.plot(run["seconds"], run["bits"], linewidth=1, label=path)
        panel.set(title=name, xlabel="seconds", ylabel="training loss, bits per byte")
        panel.legend(frameon=False)
        color = f"C{2 + len(by_step.lines)}"
        by_step.plot(loss_gaps(fused, reference), ".", markersize=3, color=color, label=name)
        by_step.legend(frameon=False)
    by_step.set_yscale("symlog", linthresh=1e-6)
    by_step.set(title="Gap between the curves", xlabel="step", ylabel="bits per byte")
    return {"same-learning": figure}
