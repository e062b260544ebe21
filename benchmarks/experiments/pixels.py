"""Pixel-by-pixel Fashion-MNIST: do Squash, the geometric init and the learned butterfly help?"""

from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.experiments import fashion_mnist
from benchmarks.experiments.conv_blocks import Blocks
from benchmarks.experiments.fashion_mnist import CLASSES, PIXELS, SIDE
from benchmarks.experiments.settings import Measurements, Runs, Settings, Variants
from benchmarks.experiments.summary import panels, table_of_kernels
from benchmarks.experiments.training import (
    Recipe,
    evaluate,
    in_batches,
    parameter_count,
    shuffled_epochs,
    train,
)
from lswm_kernels import LongConv

SEEDS = 3
WIDTH, DEPTH, ROWS = 16, 2, 16
STEPS, LR, KERNEL_LR, SQUASH = 600, 1e-2, 1e-3, 0.001
# All are bidirectional, as the butterfly has to be.
KERNELS: dict[str, dict[str, Any]] = {
    "plain": {"squash": 0, "init": "random"},
    "Squash": {"squash": SQUASH, "init": "random"},
    "Squash + geometric": {"squash": SQUASH, "init": "geometric"},
    "Squash + geometric + butterfly": {"squash": SQUASH, "init": "geometric", "butterfly": True},
}


class Classifier(nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.embedding = nn.Linear(1, WIDTH)
        layer = partial(LongConv, WIDTH, PIXELS, bidirectional=True, **options)
        self.blocks = Blocks(WIDTH, DEPTH, layer)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(pixels)).mean(1))


def variants(settings: Settings) -> Variants:
    return {name: partial(_run, settings, options) for name, options in KERNELS.items()}


def _run(settings: Settings, options: dict[str, Any]) -> Measurements:
    pixels, labels = fashion_mnist.load("train")
    held_out, rows = settings.size(1000, 2), settings.size(ROWS, 2)
    model = Classifier(**options).to(settings.device)
    recipe = Recipe(settings.budget(STEPS, 2), LR, kernel_lr=KERNEL_LR, weight_decay=0.01)
    train(model, shuffled_epochs(pixels[held_out:], labels[held_out:], rows), recipe)
    test = [part[: settings.size(len(part), 2)] for part in fashion_mnist.load("t10k")]
    return {
        "parameters": parameter_count(model),
        "validation": evaluate(
            model, in_batches(pixels[:held_out], labels[:held_out], rows)
        ).accuracy,
        "test": evaluate(model, in_batches(*test, rows)).accuracy,
        **_kernel_measurements(model),
    }


@torch.no_grad()
def _kernel_measurements(model: Classifier) -> Measurements:
    """Summaries over all kernels; for the first seed, also what the figure draws."""
    pairs = [layer.conv.taps() for layer in model.eval().blocks.layers]
    # [layer, channel, delay from −784 to 783]
    taps = torch.stack([torch.cat([reverse.flip(1), kernel], 1) for kernel, reverse in pairs]).cpu()
    power = torch.fft.rfft(taps).abs().square().mean((0, 1))
    measurements: Measurements = {
        "zero_taps": (taps == 0).float().mean().item(),
        "high_band": (power[len(power) // 2 :].sum() / power.sum()).item(),
    }
    if torch.initial_seed() == 0:
        strongest = taps[0, taps[0].norm(dim=1).argmax()]
        measurements |= {"strongest": _on_one_line(strongest), "power": _on_one_line(power)}
    return measurements


def _on_one_line(values: Tensor) -> str:
    return " ".join(f"{value:.3g}" for value in values.tolist())


def tables(runs: Runs) -> str:
    columns = {
        "validation": "Validation accuracy",
        "test": "Test accuracy",
        "zero_taps": "Taps at zero",
        "high_band": "Energy in the upper half of the band",
    }
    return table_of_kernels(runs, columns)


def figures(runs: Runs) -> dict[str, Figure]:
    figure, axes = panels(len(runs), 3, squeeze=False, sharey="row")
    for (line, image, spectrum), (variant, seeds) in zip(axes.T, runs.items(), strict=True):
        taps, power = (np.array(seeds[0][key].split(), float) for key in ("strongest", "power"))
        line.plot(np.arange(-PIXELS, PIXELS), taps, linewidth=0.4)
        line.set_title(variant, size=10)
        line.set_xlabel("delay, pixels")
        # A delay of 28 is one row up. Centre each row of delays on the output's own column.
        folded = taps[SIDE // 2 : -SIDE // 2].reshape(-1, SIDE)
        limit = np.abs(folded).max()
        extent = (-SIDE / 2 - 0.5, SIDE / 2 - 0.5, SIDE - 0.5, 0.5 - SIDE)
        image.imshow(folded, "RdBu_r", vmin=-limit, vmax=limit, extent=extent, aspect="auto")
        image.grid(False)
        image.set_xlabel("delay, columns")
        spectrum.semilogy(np.linspace(0, 0.5, len(power)), power, linewidth=0.6)
        spectrum.set_xlabel("cycles a pixel")
    labels = ("strongest first-layer kernel", "the same; delay, rows", "mean power of all kernels")
    for panel, label in zip(axes[:, 0], labels, strict=True):
        panel.set_ylabel(label, size=9)
    return {"pixels": figure}
