"""Layers to decode with, and a server that holds a decoder against the layer's own forward."""

import copy
import random

import torch
from torch import nn

from lswm_kernels import LSWM, ConvDecoder, H3Conv, LongConv, fft_conv
from lswm_kernels._core.tensors import relative_error

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


class OwnKernel(nn.Module):
    def __init__(self, channels, taps, filters=None, skip=True, backend=None):
        super().__init__()
        self.d_model, self.backend = channels, backend
        self.kernel = nn.Parameter(torch.randn(filters or channels, taps) / max(taps, 1) ** 0.5)
        self.skip = nn.Parameter(torch.randn(channels)) if skip else None

    def forward(self, x):
        return fft_conv(x.mT, self.kernel, self.skip, backend=self.backend).mT

    def decoder(self, slots):
        options = {"slots": slots, "channels": self.d_model, "backend": self.backend}
        return ConvDecoder(self.kernel, self.skip, **options)


def trained(layer):
    """With taps and biases so large that losing any of them shows."""
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.endswith("kernel.weight"):
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter) / 8)
    return layer


KINDS = {
    "lswm": lambda **options: trained(LSWM(10, 20, 2, **options)),
    "longconv": lambda **options: trained(LongConv(10, 100, **options)),
    "h3": lambda **options: trained(H3Conv(10, 100, **options)),
    "own": lambda **options: OwnKernel(10, 100, **options),
}


def width_of(layer):
    return layer.input_size if isinstance(layer, LSWM) else layer.d_model


def exact_copy(layer):
    exact = copy.deepcopy(layer).to("cpu", torch.float64).eval()
    exact.backend = None if isinstance(layer, LSWM) else "reference"  # whose loop is slow
    return exact


@torch.no_grad()
def forward(layer, x, **options):
    """The layer's outputs for one request, x [L, D]."""
    y = layer(x, **options) if isinstance(layer, LSWM) else layer(x[None], **options)
    return y[0]


class Server:
    """Drives a decoder, and remembers each slot's inputs and outputs."""

    def __init__(self, layer, slots=3, decoder=None, step=None, **options):
        self.exact, self.options = exact_copy(layer), options
        self.decoder = layer.decoder(slots, **options) if decoder is None else decoder
        self.run_step = step or self.decoder
        self.slots, self.width, self.like = slots, width_of(layer), next(layer.parameters())
        self.seen = [[] for _ in range(slots)]

    def step(self, active=None, count=1):
        for _ in range(count):
            x = torch.randn(self.slots, self.width).to(self.like)
            mask = None if active is None else torch.tensor(active).to(x.device)
            if mask is not None:
                x = x.where(mask[:, None], torch.nan)
            y = self.run_step(x) if mask is None else self.run_step(x, mask)
            assert y.dtype == x.dtype
            for slot in range(self.slots):
                if active is None or active[slot]:
                    self.seen[slot].append((x[slot, None].cpu(), y[slot, None].cpu()))
                else:
                    assert not y[slot].any()

    def prefill(self, lengths):
        """`lengths` is by slot."""
        x = torch.randn(len(lengths), max(lengths.values()), self.width)
        for row, length in enumerate(lengths.values()):
            x[row, length:] = torch.nan
        x = x.to(self.like)
        y = self.decoder.prefill(x, list(lengths.values()), list(lengths)).cpu()
        for row, (slot, length) in enumerate(lengths.items()):
            self.seen[slot].append((x[row, :length].cpu(), y[row, :length]))
            assert not y[row, length:].any()

    def reset(self, slots):
        self.check(slots)
        self.decoder.reset(slots)
        for slot in slots:
            self.seen[slot] = []

    def reorder(self, rows):
        self.check(set(range(self.slots)) - set(rows))
        self.decoder.reorder(rows)
        self.seen = [list(self.seen[row]) for row in rows]

    def check(self, slots=None):
        for slot in range(self.slots) if slots is None else slots:
            if self.seen[slot]:
                x, y = map(torch.cat, zip(*self.seen[slot], strict=True))
                expected = forward(self.exact, x.double(), **self.options)
                assert relative_error(y, expected) < LIMITS[y.dtype]

    def serve_at_random(self, rounds, seed=0, longest=150):
        rng, slots = random.Random(seed), range(self.slots)
        for _ in range(rounds):
            chosen = rng.sample(slots, rng.randint(1, self.slots))
            self.prefill({slot: rng.randint(0, rng.choice([5, longest])) for slot in chosen})
            self.step(count=rng.randint(1, 20))
            self.reorder(rng.choices(slots, k=self.slots))
            self.step([rng.random() < 0.7 for _ in slots], count=rng.randint(1, 40))
            self.reset(rng.sample(slots, rng.randint(0, 1)))
        self.check()


def cross_every_tile(server, span):
    """Each size of tile, once to overwrite and once to add; then the outputs that it reaches."""
    sizes = [32 << level for level in range((span // 32).bit_length())]
    ends = [*sizes, *(3 * size for size in sizes)]
    server.prefill({slot: end - 2 for slot, end in enumerate(ends, server.slots - len(ends))})
    server.step([slot != server.slots - 1 for slot in range(server.slots)])
    server.step(count=3)
    server.prefill(dict.fromkeys(range(server.slots), span))
    server.check()
