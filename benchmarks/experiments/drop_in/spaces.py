"""Putting the spaces back into text that has lost them, with a bidirectional stack."""

import torch
from torch import Tensor, nn

from benchmarks.experiments.language import load_text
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

BYTES, FEATURES, WIDTH, DEPTH, ROWS, STEPS = 256, 32, 64, 2, 16, 48


def without_spaces(text: Tensor) -> Batch:
    """Rows of the other bytes, and whether a space or a line end followed each."""
    space = torch.isin(text, torch.tensor(list(b" \n")))
    kept, followed = text[:-1][~space[:-1]], space[1:][~space[:-1]]
    return kept.long().unfold(0, STEPS, STEPS), followed.long().unfold(0, STEPS, STEPS)


def run(settings: Settings, layer: Layer) -> Measurements:
    text = load_text(settings, STEPS)
    rnn = layer(FEATURES, WIDTH, DEPTH, dropout=0.1, bidirectional=True, batch_first=True)
    model = nn.Sequential(nn.Embedding(BYTES, FEATURES), OutputsOf(rnn), nn.Linear(2 * WIDTH, 2))
    batches = shuffled_epochs(*without_spaces(text.training), ROWS)
    train(model.to(settings.device), batches, plain_adam(settings.budget(300, 2), 3e-3))
    held_out = without_spaces(text.validation[: settings.size(50_000, 200)])
    return evaluate(model, in_batches(*held_out, 256))._asdict()
