"""Next-byte prediction with stacks of several depths."""

from torch import nn

from benchmarks.experiments.language import held_out_bits, load_text, training_batches
from benchmarks.experiments.rivals import Layer, OutputsOf
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import Recipe, train

DEPTHS = (1, 2, 4, 8)
WIDTH, ROWS, CONTEXT, BYTES = 64, 16, 64, 256


def run(settings: Settings, layer: Layer, depth: int) -> Measurements:
    text = load_text(settings, CONTEXT)
    model = nn.Sequential(
        nn.Embedding(BYTES, WIDTH),
        OutputsOf(layer(WIDTH, WIDTH, depth, batch_first=True)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, BYTES),
    ).to(settings.device)
    train(model, training_batches(text, ROWS), Recipe(settings.budget(500, 2), lr=1e-2))
    return held_out_bits(model, text, settings)
