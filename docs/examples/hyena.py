"""A Hyena-style layer (Poli et al., arXiv 2302.10866) on `fft_conv`.

It learns, and then generates, a pattern that repeats every 20 tokens.
"""

import torch
from torch import Tensor, nn

from lswm_kernels import ConvStream, fft_conv

WIDTH, FILTERS, LENGTH, TOKENS, PERIOD = 32, 8, 64, 10, 20


class Hyena(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.short_kernel = nn.Parameter(torch.randn(3 * WIDTH, 3) / 3**0.5)
        # A small network makes the long kernels, and four channels share each of them.
        self.kernel_network = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, FILTERS))
        self.skip = nn.Parameter(torch.zeros(WIDTH))

    def long_kernel(self) -> Tensor:
        delays = torch.arange(LENGTH, device=self.skip.device)[:, None]
        angles = delays * torch.linspace(0.1, 3, 16, device=self.skip.device)
        window = torch.exp(-delays / LENGTH)
        return (self.kernel_network(torch.cat([angles.sin(), angles.cos()], 1)) * window).T

    def forward(self, x: Tensor) -> Tensor:
        """x [B, L, WIDTH] -> [B, L, WIDTH]"""
        q, k, v = fft_conv(self.input(x).mT, self.short_kernel).chunk(3, 1)
        y = fft_conv(v, self.long_kernel(), self.skip, pre_gate=k, post_gate=q, channel_major=True)
        return self.output(y.mT)

    def start(self) -> tuple[ConvStream, ConvStream]:
        return ConvStream(self.short_kernel), ConvStream(self.long_kernel(), self.skip)

    def extend(
        self, x: Tensor, streams: tuple[ConvStream, ConvStream]
    ) -> tuple[Tensor, tuple[ConvStream, ConvStream]]:
        """`forward` on the next positions, be they a whole prompt or a single token."""
        qkv, short = streams[0].prefill(self.input(x).mT)
        q, k, v = qkv.chunk(3, 1)
        y, long = streams[1].prefill(k * v)
        return self.output((q * y).mT), (short, long)


def patterns(rows: int) -> Tensor:
    return torch.randint(TOKENS, (rows, PERIOD))[:, torch.arange(LENGTH) % PERIOD]


torch.manual_seed(0)
embedding, layer, head = nn.Embedding(TOKENS, WIDTH), Hyena(), nn.Linear(WIDTH, TOKENS)
model = nn.Sequential(embedding, layer, head)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(200):
    tokens = patterns(16)
    logits = model(tokens[:, :-1])[:, PERIOD - 1 :]
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits.mT, tokens[:, PERIOD:]).backward()
    optimizer.step()

expected = patterns(4)
text = new = expected[:, :PERIOD]
with torch.no_grad():
    streams = layer.start()
    while text.shape[1] < LENGTH:
        y, streams = layer.extend(embedding(new), streams)
        new = head(y[:, -1:]).argmax(2)
        text = torch.cat([text, new], 1)
print(*("".join(map(str, row)) for row in text.tolist()), sep="\n")
assert (text == expected).float().mean() > 0.95
