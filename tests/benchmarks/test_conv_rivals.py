"""The calls to rivals that need a GPU, against stand-ins with their published signatures."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from lswm_kernels.bench import conv
from lswm_kernels.bench.conv import Inputs, Shape


def depthwise(x, weight, bias, silu):
    padded = functional.pad(x, (weight.shape[1] - 1, 0))
    y = functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return functional.silu(y) if silu else y


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
    assert seq_idx is None
    return depthwise(x, weight, bias, {None: False, "silu": True}[activation])


def causal_conv1d(x, weight, bias=None, activation="identity", channel_last=False):
    assert x.is_contiguous() and weight.is_contiguous()
    if channel_last:
        return causal_conv1d(x.mT.contiguous(), weight.T.contiguous(), bias, activation).mT
    return depthwise(x, weight, bias, {"identity": False, "silu": True}[activation])


def fft_causal_conv1d(x, weight):
    return depthwise(x, weight.flip(1), None, silu=False)


@pytest.mark.parametrize("rival", [conv.conv1d, conv.causal_conv1d, conv.subquadratic_ops])
@pytest.mark.parametrize(
    "options",
    [
        {"taps": 3},
        {"taps": 4, "gated": False, "activation": "silu", "channel_last": True},
        {"taps": 4, "activation": "gelu"},
        {"activation": "silu"},
    ],
    ids=str,
)
def test_a_rival_computes_what_we_do(monkeypatch, rival, options):
    for module, function in {
        "causal_conv1d": causal_conv1d_fn,
        "subquadratic_ops_torch.causal_conv1d": causal_conv1d,
        "subquadratic_ops_torch.fft_causal_conv1d": fft_causal_conv1d,
    }.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{function.__name__: function}))
    inputs = Inputs.random(Shape(2, 4, 300, torch.float64, **options), torch.device("cpu"))
    assert rival(inputs, backward=True).error < 1e-13
