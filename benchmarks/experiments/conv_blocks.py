"""The network that the long-convolution experiments share."""

from collections.abc import Callable

from torch import Tensor, nn


class Blocks(nn.Module):
    """Pre-norm residual blocks, each around one sequence layer, and a last norm."""

    def __init__(self, width: int, depth: int, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x), lengths)
        return self.last_norm(x)
