"""A word-level language model under plain SGD at rate 20, with the state carried between batches.

The sizes and settings are those of word_language_model in github.com/pytorch/examples.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.experiments.language import load_text
from benchmarks.experiments.rivals import Layer, map_state
from benchmarks.experiments.settings import Measurements, Settings

WIDTH, DEPTH, DROPOUT = 200, 2, 0.2
ROWS, UNROLLED_STEPS = 20, 35
LR, MAX_NORM = 20.0, 0.25
VOCABULARY = 2000  # the commonest words, and one token for all others


class WordModel(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.rnn = layer(WIDTH, WIDTH, DEPTH, dropout=DROPOUT, batch_first=True)
        self.dropout = nn.Dropout(DROPOUT)
        self.decoder = nn.Linear(WIDTH, VOCABULARY)
        for weight in (self.embedding.weight, self.decoder.weight):
            nn.init.uniform_(weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, words: Tensor, state: Any) -> tuple[Tensor, Any]:
        y, state = self.rnn(self.dropout(self.embedding(words)), state)
        return self.decoder(self.dropout(y)), state


def tokenise(training: bytes, validation: bytes) -> list[Tensor]:
    """Words, marks and line ends, numbered by how common they are in the training text."""
    texts = [re.findall(rb"[\w']+|[^\w\s]|\n", text.lower()) for text in (training, validation)]
    commonest = Counter(texts[0]).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(commonest, 1)}
    return [torch.tensor([numbers.get(word, 0) for word in words]) for words in texts]


def run(settings: Settings, layer: Layer) -> Measurements:
    text = load_text(settings, UNROLLED_STEPS)
    streams = tokenise(text.training.numpy().tobytes(), text.validation.numpy().tobytes())
    training, validation = (s[: settings.size(len(s), 100)].to(settings.device) for s in streams)
    model = WordModel(layer).to(settings.device)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    perplexities = []
    for _ in range(settings.budget(2, 1)):
        for loss, _ in _losses(model.train(), training):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        perplexities.append(_perplexity(model, validation))
    return {"perplexity": perplexities[-1], "by_epoch": perplexities}


def _losses(model: WordModel, stream: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Reads the stream as ROWS parallel parts. Yields each batch's mean loss and its size."""
    rows, state = stream[: len(stream) // ROWS * ROWS].view(ROWS, -1), None
    batches = (part.split(UNROLLED_STEPS, 1) for part in (rows[:, :-1], rows[:, 1:]))
    for words, targets in zip(*batches, strict=True):
        logits, state = model(words, state)
        state = map_state(Tensor.detach, state)
        yield nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()), targets.numel()


@torch.no_grad()
def _perplexity(model: WordModel, stream: Tensor) -> float:
    losses = list(_losses(model.eval(), stream))
    total = sum(loss.item() * size for loss, size in losses)
    return math.exp(total / sum(size for _, size in losses))
