"""Byte-level language models on each of the library's layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, H3Conv, LongConv, LSWMState

MODELS = ("lswm", "longconv", "h3")
VOCABULARY = 256
TEMPERATURE = 0.7


class Recurrent(nn.Module):
    def __init__(self, width: int, layers: int, **options: Any) -> None:
        super().__init__()
        self.lswm = LSWM(width, width, layers, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.lswm(x)[0]

    def resume(self, x: Tensor, state: LSWMState | None) -> tuple[Tensor, LSWMState]:
        return self.lswm(x, state)


class Convolutional(nn.Module):
    """Pre-norm residual blocks."""

    def __init__(self, kind: type, width: int, layers: int, context: int, **options: Any) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.mixers: Any = nn.ModuleList(kind(width, context, **options) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x))
        return x

    def resume(self, x: Tensor, caches: list[Any] | None) -> tuple[Tensor, list[Any]]:
        """A whole prompt with no caches, and one position at a time from then on."""
        following = []
        for index, (norm, mixer) in enumerate(zip(self.norms, self.mixers, strict=True)):
            if caches is None:
                y, cache = mixer.prefill(norm(x))
            else:
                y, cache = mixer.step(norm(x[:, 0]), caches[index])
            x = x + y.view_as(x)
            following.append(cache)
        return x, following


class ByteModel(nn.Module):
    """bytes [B, T] -> logits of the next byte [B, T, 256]. `options` go to the layers."""

    def __init__(self, model: str, width: int, layers: int, context: int, **options: Any) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.body: Any
        if model == "lswm":
            self.body = Recurrent(width, layers, **options)
        else:
            kind = LongConv if model == "longconv" else H3Conv
            self.body = Convolutional(kind, width, layers, context, **options)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.embedding(tokens)))

    @torch.no_grad()
    def sample(self, prompt: Tensor, count: int, temperature: float = TEMPERATURE) -> Tensor:
        """The `count` bytes that follow prompt [B, T]. A temperature of 0 takes the likeliest."""
        tokens, memory = [prompt], None
        for _ in range(count):
            y, memory = self.body.resume(self.embedding(tokens[-1]), memory)
            logits = self.head(y[:, -1])
            # With Gumbel noise added, the largest logit is a draw from the softmax.
            noise = -torch.empty_like(logits).exponential_().log()
            tokens.append((logits + temperature * noise).argmax(1, keepdim=True))
        return torch.cat(tokens[1:], 1)


def bits_per_byte(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) / math.log(2)


@torch.no_grad()
def mean_bits_per_byte(model: nn.Module, windows: Tensor, batch_size: int) -> float:
    batches = windows.split(batch_size)
    return sum(bits_per_byte(model, batch).item() * len(batch) for batch in batches) / len(windows)
