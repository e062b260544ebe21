"""Operators in the style of StripedHyena 2 (Ku et al., arXiv 2503.01868), on `fft_conv`.

Each is a Hyena operator (Poli et al., arXiv 2302.10866), and they differ only in the inner filter:
short, medium or long. A stack of the three learns to continue a pattern, and then to recall the key
that came before it, which only the long filter can reach.
"""

import math

import torch
from torch import Tensor, nn

from lswm_kernels import ConvStream, fft_conv

WIDTH, FILTERS, LENGTH = 32, 8, 80  # four channels share each inner filter
DIGITS, KEYS, PREFIX, PERIOD = 10, 4, 4, 20
ALPHABET = "0123456789ABCD?"  # the digits, the keys and the question
TOKENS = len(ALPHABET)

Streams = tuple[ConvStream, ConvStream]


class ExplicitFilter(nn.Module):
    """Learns every tap, under a window that decays by up to e^-`decay` over the filter."""

    window: Tensor

    def __init__(self, taps: int, decay: float = 0.0) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(FILTERS, taps) / taps**0.5)
        rates = torch.linspace(0, decay, FILTERS)[:, None]
        self.register_buffer("window", torch.exp(-rates * torch.arange(taps) / taps))

    def forward(self) -> Tensor:
        return self.taps * self.window


class ModalFilter(nn.Module):
    """kernel[g, t] = Σ residues[g, n]·exp(poles[g, n]·t), over the modes n."""

    def __init__(self, length: int, modes: int = 16) -> None:
        super().__init__()
        self.length = length
        self.log_rates = nn.Parameter(torch.randn(FILTERS, modes) - math.log(length))
        self.residues = nn.Parameter(torch.randn(FILTERS, modes) / modes)

    def forward(self) -> Tensor:
        # With t = side·a + b, the sum is a matrix product of exp(poles·side·a) and exp(poles·b).
        # That takes 2·√length exponentials for each mode, and no [filters, modes, length] tensor.
        side = math.isqrt(self.length - 1) + 1
        exponents = -self.log_rates.exp()[..., None] * torch.arange(side).to(self.residues)
        coarse, fine = self.residues[..., None] * (side * exponents).exp(), exponents.exp()
        with torch.autocast(fine.device.type, enabled=False):  # or the taps would have 16 bits
            return (coarse.mT @ fine).flatten(1)[:, : self.length]


class Hyena(nn.Module):
    """x + output(q · (filter ∗ (k·v))), where a filter of three taps makes each of q, k and v."""

    def __init__(self, inner_filter: nn.Module) -> None:
        super().__init__()
        self.norm, self.input = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.short_kernel = nn.Parameter(torch.randn(3 * WIDTH, 3) / 3**0.5)
        self.short_bias = nn.Parameter(torch.zeros(3 * WIDTH))
        self.inner_filter, self.skip = inner_filter, nn.Parameter(torch.zeros(WIDTH))
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        """x [B, L, WIDTH] -> [B, L, WIDTH]"""
        u = self.input(self.norm(x)).mT
        q, k, v = fft_conv(u, self.short_kernel, bias=self.short_bias).chunk(3, 1)
        y = fft_conv(v, self.inner_filter(), self.skip, pre_gate=k, post_gate=q, channel_major=True)
        return x + self.output(y.mT)

    def start(self) -> Streams:
        return ConvStream(self.short_kernel), ConvStream(self.inner_filter(), self.skip)

    def extend(self, x: Tensor, streams: Streams) -> tuple[Tensor, Streams]:
        """`forward` on the next positions, be they a whole prompt or a single token."""
        qkv, short = streams[0].prefill(self.input(self.norm(x)).mT)
        q, k, v = (qkv + self.short_bias[:, None]).chunk(3, 1)
        y, inner = streams[1].prefill(k * v)
        return x + self.output((q * y).mT), (short, inner)


def texts(rows: int) -> Tensor:
    """A key, written PREFIX times, a pattern that repeats, the question, and the key again."""
    key = DIGITS + torch.randint(KEYS, (rows, 1))
    pattern = torch.randint(DIGITS, (rows, PERIOD))[:, torch.arange(LENGTH - PREFIX - 2) % PERIOD]
    return torch.cat([key.expand(-1, PREFIX), pattern, torch.full_like(key, TOKENS - 1), key], 1)


torch.manual_seed(0)
layers = [Hyena(ExplicitFilter(7)), Hyena(ExplicitFilter(24, decay=2)), Hyena(ModalFilter(LENGTH))]
embedding, head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
model = nn.Sequential(embedding, *layers, nn.LayerNorm(WIDTH), head)
optimizer = torch.optim.Adam(model.parameters(), 4e-3)
for _ in range(200):
    tokens = texts(16)
    losses = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
    optimizer.zero_grad()
    (losses[:, PREFIX + PERIOD - 1 : -2].mean() + losses[:, -1].mean()).backward()
    optimizer.step()

expected = texts(8)
text = new = expected[:, : PREFIX + PERIOD]
with torch.no_grad():
    streams = [layer.start() for layer in layers]
    while text.shape[1] < LENGTH:
        x = embedding(new)
        for index, layer in enumerate(layers):
            x, streams[index] = layer.extend(x, streams[index])
        asks = text.shape[1] == LENGTH - 2
        new = expected[:, -2:-1] if asks else head(x[:, -1:]).argmax(2)
        text = torch.cat([text, new], 1)
print(*("".join(ALPHABET[token] for token in row) for row in text.tolist()), sep="\n")
assert (text == expected).float().mean() > 0.95
assert (text == expected)[:, -1].float().mean() > 0.8
