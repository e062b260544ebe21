"""Two tasks on Fashion-MNIST."""

from torch import Tensor, nn

from benchmarks.experiments import fashion_mnist
from benchmarks.experiments.fashion_mnist import CLASSES, SIDE
from benchmarks.experiments.rivals import Layer, OutputsOf
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import (
    Batch,
    evaluate,
    in_batches,
    plain_adam,
    shuffled_epochs,
    train,
)

GREYS = 16


class RowReader(nn.Module):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__()
        self.rnn, self.head = layer(SIDE, width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.rnn(pixels.view(-1, SIDE, SIDE))[0][:, -1])


def run_rows(settings: Settings, layer: Layer) -> Measurements:
    """Names an image from the last h, after reading the image a row at a time."""
    model = RowReader(layer, 64).to(settings.device)
    batches = shuffled_epochs(*fashion_mnist.load("train"), 64)
    train(model, batches, plain_adam(settings.budget(300, 2), 3e-3))
    return evaluate(model, in_batches(*fashion_mnist.load("t10k"), 500))._asdict()


def run_next_pixel(settings: Settings, layer: Layer) -> Measurements:
    """A wide layer predicts each pixel of an image of 14 × 14, in 16 greys."""
    width = settings.size(512, 32)
    rnn = OutputsOf(layer(64, width, batch_first=True))
    model = nn.Sequential(nn.Embedding(GREYS, 64), rnn, nn.Linear(width, GREYS)).to(settings.device)
    batches = shuffled_epochs(*_pixels_and_next("train"), 6)
    train(model, batches, plain_adam(settings.budget(120, 2), 1e-3))
    inputs, targets = _pixels_and_next("t10k")
    return evaluate(model, in_batches(inputs[:128], targets[:128], 64))._asdict()


def _pixels_and_next(part: str) -> Batch:
    pixels = fashion_mnist.load(part)[0].view(-1, SIDE, SIDE)[:, ::2, ::2].flatten(1)
    darkest, lightest = pixels.aminmax()
    greys = ((pixels - darkest) / (lightest - darkest) * (GREYS - 1)).round().long()
    return greys[:, :-1], greys[:, 1:]
