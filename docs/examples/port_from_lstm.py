"""A script for `nn.LSTM`, ported to `LSWM`. Each changed line is below the line that it replaces.

It learns to predict a noisy wave by truncated backpropagation through time.
"""

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, LSWMState

ROWS, WIDTH, LAYERS, WINDOW = 8, 32, 2, 32


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # self.rnn = nn.LSTM(1, WIDTH, LAYERS)
        self.rnn = LSWM(1, WIDTH, LAYERS, batch_first=False)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor, state: LSWMState) -> tuple[Tensor, LSWMState]:
        y, state = self.rnn(x, state)
        return self.head(y), state


torch.manual_seed(0)
time = torch.arange(150 * WINDOW + 1)[:, None, None]
wave = torch.sin(time / 3 + 6 * torch.rand(ROWS, 1))  # [T, B, 1]
noisy = wave + 0.2 * torch.randn_like(wave)

model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
# state = (torch.zeros(LAYERS, ROWS, WIDTH), torch.zeros(LAYERS, ROWS, WIDTH))
state = model.rnn.initial_state(ROWS)
for inputs, targets in zip(noisy[:-1].split(WINDOW), wave[1:].split(WINDOW), strict=True):
    predictions, state = model(inputs, state)
    loss = nn.functional.mse_loss(predictions, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # state = (state[0].detach(), state[1].detach())
    state = state.detach()

repeating = nn.functional.mse_loss(noisy[:-1], wave[1:])
print(f"error {loss.item():.3f}; repeating the last input gives {repeating:.3f}")
assert loss < repeating / 3
