"""Raw input of any size: at each of 1,000 steps, name the sign that a feature had two steps ago."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import nn

from benchmarks.experiments.rivals import Layer, OutputsOf
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import Batch, Recipe, data_generator, evaluate, train

STD_AND_MEAN = ((0.1, 0), (1, 0), (10, 0), (1000, 0), (1, 10), (1, 100))
FEATURES, WIDTH, ROWS, STEPS, DELAY = 8, 32, 2, 1000, 2


def delayed_signs(
    std: float, mean: float, steps: int, generator: torch.Generator
) -> Iterator[Batch]:
    while True:
        noise = torch.randn(ROWS, DELAY + steps, FEATURES, generator=generator)
        yield mean + std * noise[:, DELAY:], (noise[:, :steps, 0] > 0).long()


def run(settings: Settings, layer: Layer, std: float, mean: float) -> Measurements:
    rnn, steps = layer(FEATURES, WIDTH, batch_first=True), settings.size(STEPS, 8)
    model = nn.Sequential(OutputsOf(rnn), nn.Linear(WIDTH, 2)).to(settings.device)
    batches = delayed_signs(std, mean, steps, data_generator())
    history = train(model, batches, Recipe(settings.budget(300, 2), lr=1e-2))
    test = islice(delayed_signs(std, mean, steps, data_generator("test")), 4)
    norms = torch.tensor([step.gradient_norm for step in history])  # its max keeps a NaN
    return {"accuracy": evaluate(model, test).accuracy, "largest_gradient_norm": norms.max().item()}
