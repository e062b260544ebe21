"""What `train` measures, and the plainer model that its runs had up to release 0.2."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, H3Conv, LongConv
from lswm_kernels.models import Block, BlocksDecoder, LanguageDecoder

VOCABULARY = 256
TEMPERATURE = 0.7


class Recurrent(nn.Module):
    def __init__(self, width: int, layers: int, **options: Any) -> None:
        super().__init__()
        self.lswm = LSWM(width, width, layers, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.lswm(x)[0]

    def decoder(self, slots: int) -> Any:
        return self.lswm.decoder(slots)


class Convolutional(nn.Module):
    """Pre-norm residual blocks, with no MLPs."""

    def __init__(self, kind: type, width: int, layers: int, context: int, **options: Any) -> None:
        super().__init__()
        self.norms: Any = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.mixers: Any = nn.ModuleList(kind(width, context, **options) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x))
        return x

    def decoder(self, slots: int) -> Any:
        blocks = [Block(mixer, mlp_ratio=0) for mixer in self.mixers]
        for block, norm in zip(blocks, self.norms, strict=True):
            block.norm = norm
        return BlocksDecoder(blocks, slots)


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

    def decoder(self, slots: int) -> LanguageDecoder:
        return LanguageDecoder(self.embedding, self.body.decoder(slots), self.head)


def bits_per_byte(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) / math.log(2)


def bits_in_stretches(model: nn.Module, windows: Tensor, mesh: Any) -> Tensor:
    """`bits_per_byte`, where all processes have the same windows and each takes a stretch of them.

    Its backward gives every process the whole gradient.
    """
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    tokens, targets = (
        distribute_tensor(part, mesh, [Shard(1)], src_data_rank=None)
        for part in (windows[:, :-1], windows[:, 1:])
    )
    logits = model(tokens).to_local().flatten(0, 1)
    nats = nn.functional.cross_entropy(logits, targets.to_local().flatten(), reduction="sum")
    return DTensor.from_local(nats, mesh, [Partial()]).full_tensor() / targets.numel() / math.log(2)


@torch.no_grad()
def mean_bits_per_byte(model: nn.Module, windows: Tensor, batch_size: int) -> float:
    batches = windows.split(batch_size)
    return sum(bits_per_byte(model, batch).item() * len(batch) for batch in batches) / len(windows)
