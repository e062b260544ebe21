"""Predicting the next value of a sine wave, with L-BFGS and no line search, in float64.

The model and the optimiser are those of time_sequence_prediction in github.com/pytorch/examples,
on fewer and shorter waves. Repeating the last value scores 1.25e-3, or −2.9 as log₁₀.
"""

import math

import torch
from torch import Tensor, nn

from benchmarks.experiments.rivals import Layer, OutputsOf
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import Batch, data_generator

WIDTH, DEPTH = 51, 2
WAVES, STEPS, STEPS_PER_RADIAN = 16, 200, 20


def waves(steps: int, generator: torch.Generator) -> Batch:
    phases = 2 * math.pi * torch.rand(WAVES, 1, 1, generator=generator, dtype=torch.float64)
    values = (phases + torch.arange(steps + 1)[:, None] / STEPS_PER_RADIAN).sin()
    return values[:, :-1], values[:, 1:]


def run(settings: Settings, layer: Layer) -> Measurements:
    model = nn.Sequential(OutputsOf(layer(1, WIDTH, DEPTH, batch_first=True)), nn.Linear(WIDTH, 1))
    model.to(settings.device, torch.float64)
    training, test = (
        waves(settings.size(STEPS, 4), data_generator(s)) for s in ("training", "test")
    )
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.8)

    def error(inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(
            model(inputs.to(settings.device)), targets.to(settings.device)
        )

    def backpropagate() -> Tensor:
        optimizer.zero_grad()
        loss = error(*training)
        loss.backward()
        return loss

    for _ in range(settings.budget(5, 1)):  # each takes 20 iterations
        optimizer.step(backpropagate)
    return {"log_mse": error(*test).log10().item()}
