"""Training on documents that are packed end to end into rows, so that no step is spent on padding.

`resets` marks where each document starts, and the layer then treats it as if it stood alone. Here a
document is a random token followed by blanks, and the model must name that token at every step.
"""

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM

TOKENS, BLANK, WIDTH, ROWS, LENGTH = 8, 8, 32, 4, 128


def document() -> tuple[Tensor, Tensor]:
    """Its inputs and its targets."""
    targets = torch.randint(TOKENS, ()).expand(int(torch.randint(3, 12, ())))
    return targets.where(torch.arange(len(targets)) == 0, BLANK), targets


def packed_row() -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and resets, each [LENGTH]. The last document is cut short."""
    pieces, filled = [], 0
    while filled < LENGTH:
        inputs, targets = document()
        pieces.append((inputs, targets, torch.arange(len(inputs)) == 0))
        filled += len(inputs)
    inputs, targets, resets = (torch.cat(field)[:LENGTH] for field in zip(*pieces, strict=True))
    return inputs, targets, resets


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS + 1, WIDTH)
        self.rnn = LSWM(WIDTH, WIDTH, num_layers=2)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor, resets: Tensor | None = None) -> Tensor:
        return self.head(self.rnn(self.embedding(tokens), resets=resets)[0])


torch.manual_seed(0)
model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    inputs, targets, resets = torch.utils.data.default_collate([packed_row() for _ in range(ROWS)])
    logits = model(inputs, resets)
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    optimizer.step()

accuracy = (logits.argmax(2) == targets).float().mean()
print(f"accuracy {accuracy:.0%}")
assert accuracy > 0.95

# A document gives the same outputs in a packed row as it does alone.
start, end = resets[0].nonzero()[1:3, 0]
alone = model(inputs[:1, start:end])
assert torch.allclose(model(inputs, resets)[:1, start:end], alone, atol=1e-4)
