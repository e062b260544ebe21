"""Next-byte prediction."""

from torch import nn

from benchmarks.experiments.language import held_out_bits, load_text, training_batches
from benchmarks.experiments.rivals import Layer, OutputsOf
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import Recipe, plain_adam, train

ROWS, CONTEXT, BYTES = 16, 64, 256


def run_tuned(settings: Settings, layer: Layer, depth: int) -> Measurements:
    """A careful script: a `LayerNorm` before the classifier, a schedule, and clipping."""
    sizes, recipe = (64, 64, depth), Recipe(settings.budget(500, 2), lr=1e-2)
    return _run(settings, layer, *sizes, nn.LayerNorm, recipe)


def run_plain(
    settings: Settings, layer: Layer, sizes: tuple[int, int, int], steps: int, lr: float
) -> Measurements:
    """A first script, with none of those. `sizes` are the layer's first three arguments."""
    return _run(settings, layer, *sizes, nn.Identity, plain_adam(settings.budget(steps, 2), lr))


def _run(
    settings: Settings,
    layer: Layer,
    features: int,
    width: int,
    depth: int,
    norm: type[nn.Module],
    recipe: Recipe,
) -> Measurements:
    text = load_text(settings, CONTEXT)
    model = nn.Sequential(
        nn.Embedding(BYTES, features),
        OutputsOf(layer(features, width, depth, batch_first=True)),
        norm(width),
        nn.Linear(width, BYTES),
    ).to(settings.device)
    train(model, training_batches(text, ROWS), recipe)
    return held_out_bits(model, text, settings)
