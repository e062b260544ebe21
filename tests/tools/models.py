"""The layers that each tool is tried on. All map x [B, L, WIDTH] to one tensor."""

import pytest
import torch

from lswm_kernels import LSWM, H3Conv, LongConv

WIDTH, MAX_LEN = 4, 12
TOLERANCE = 1e-5


class Outputs(torch.nn.Module):
    """An `LSWM`'s outputs, with its final state added in so that the tests see that too."""

    def __init__(self, *sizes, **options):
        super().__init__()
        self.rnn = LSWM(*sizes, **options)

    def forward(self, x):
        y, state = self.rnn(x)
        return y + sum(state).sum((0, 2))[:, None, None] / 16


class Padded(torch.nn.Module):
    """The one model that also takes `lengths`. Its second direction reverses rows within them."""

    def __init__(self):
        super().__init__()
        self.rnn = LSWM(WIDTH, bidirectional=True)

    def forward(self, x, lengths):
        return self.rnn(x, lengths=lengths)[0]


LAYERS = {
    "LSWM": lambda: Outputs(WIDTH, 6, heads=2, bidirectional=True),
    "LongConv": lambda: LongConv(WIDTH, MAX_LEN, channels=2, bidirectional=True),
    "H3Conv": lambda: H3Conv(WIDTH, MAX_LEN, head_dim=2, squash=0.01),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def build(name):
    """With weights large enough that every term shows in the output."""
    layer = LAYERS[name]()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return layer.eval()


def sequence(batch, length):
    return torch.randn(batch, length, WIDTH)


def dynamic_shapes():
    return ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
