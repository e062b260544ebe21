"""What lets PyTorch's recurrent layers and ours take each other's place in a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, LSWMEncoder

Layer = Callable[..., nn.Module]  # takes nn.LSTM's arguments


def default_encoder(vocabulary: int, width: int) -> LSWMEncoder:
    """With the defaults of `LSWM` in place of the encoder's own, which are the published ones."""
    encoder = LSWMEncoder(vocabulary, width)
    encoder.lswm = LSWM(width)
    return encoder


class OutputsOf(nn.Module):
    """A recurrent layer without its final state, for `nn.Sequential`."""

    def __init__(self, rnn: nn.Module) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


def map_state(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    """Applies `function` to a GRU's state, or to each field of an LSTM's or an LSWM's."""
    return function(state) if isinstance(state, Tensor) else tuple(map(function, state))


class TorchEncoder(nn.Module):
    """tokens [B, T] -> LayerNorm of the last h of an `nn.LSTM` or `nn.GRU`, [B, width]."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.rnn = kind(width, width, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.rnn(self.embedding(tokens))[0][:, -1])


@torch.no_grad()
def chrono_init(lstm: nn.LSTM, longest_memory: int) -> None:
    """Tallec and Ollivier's (arXiv 1804.11188): bf = log U(1, longest − 1), and bi = −bf."""
    lstm.bias_hh_l0.zero_()
    input_gate, forget_gate, _, _ = lstm.bias_ih_l0.zero_().chunk(4)
    forget_gate.uniform_(1, longest_memory - 1).log_()
    input_gate.copy_(-forget_gate)
