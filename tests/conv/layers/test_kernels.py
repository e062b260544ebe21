"""Inits, regularisers and the implicit form."""

import math

import numpy as np
import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers import H3Conv, LongConv
from tests.conv.layers.oracle import FP32, FP64, WIDTH, every_kind, formula, make, sequence


def smoothed(row, smooth):
    if smooth == "time":
        return np.convolve(row, np.ones(7) / 7)[3:-3]
    if smooth == "frequency":
        spectrum = np.convolve(np.fft.rfft(row), np.exp(-(np.arange(-3, 4) ** 2) / 2))[3:-3]
        return np.fft.irfft(spectrum, len(row))
    return row


@pytest.mark.parametrize("smooth", [None, "time", "frequency"])
@pytest.mark.parametrize("max_len", [1, 2, 5, 32, 33])
def test_a_kernel_is_smoothed_and_then_squashed(smooth, max_len):
    kernel = make("longconv", max_len, smooth=smooth, squash=0.001).conv.kernel
    rows = np.stack([smoothed(row, smooth) for row in kernel.weight.detach().numpy()])
    expected = np.sign(rows) * np.maximum(np.abs(rows) - 0.001, 0)
    assert relative_error(kernel(), torch.from_numpy(expected)) < FP64


@pytest.mark.parametrize("layer_type", [LongConv, H3Conv])
def test_by_default_every_tap_can_learn(layer_type):
    layer = layer_type(256, 64)
    assert not layer.conv.kernel.weight.all()  # the fast channels' late taps start at exactly 0
    layer(torch.randn(2, 64, 256)).square().sum().backward()
    assert all(p.grad.all() for name, p in layer.named_parameters() if "kernel" in name)


@every_kind
@pytest.mark.parametrize("squash", [None, 0.03])
def test_a_checkpoint_keeps_its_squash(kind, squash):
    trained, loaded, x = make(kind, squash=squash), make(kind), sequence(2, 9)
    loaded.load_state_dict(dict(trained.state_dict()))  # as safetensors would give it back
    assert torch.equal(loaded(x), trained(x))
    assert loaded.options.squash == trained.options.squash
    with pytest.warns(UserWarning, match="replaces this layer's 0.01"):
        (told_otherwise := make(kind, squash=0.01)).load_state_dict(trained.state_dict())
    assert torch.equal(told_otherwise(x), trained(x))


def test_loading_part_of_a_layer_leaves_its_squash_alone():
    layer = LongConv(2, 4)
    layer.load_state_dict({"output.bias": torch.ones(4)}, strict=False)
    del (weights := layer.state_dict())["conv.kernel.squash"]
    assert layer.load_state_dict(weights, strict=False).missing_keys == ["conv.kernel.squash"]
    assert layer.options.squash == 0


def test_kernel_dropout_drops_single_taps_in_training_only():
    kernel = make("longconv", 1000, squash=0, kernel_dropout=0.25).conv.kernel
    taps = kernel()
    kept = taps != 0
    assert kept.double().mean(1).tolist() == pytest.approx([0.75] * WIDTH, abs=0.05)
    assert relative_error(taps[kept], kernel.weight[kept] / 0.75) < FP64
    assert torch.equal(kernel.eval()(), kernel.weight)


@pytest.mark.parametrize("init", ["geometric", "random"])
def test_inits_have_the_published_spread(init):
    channels, length = 16, 4096
    weight = LongConv(channels, length, init=init).conv.kernel.weight.detach()
    for h, row in enumerate(weight):
        decay = torch.exp(-torch.arange(length) / length * (channels / 2) ** (h / channels))
        normalised = row / (0.02 * decay if init == "geometric" else 0.002)
        assert normalised.view(2, -1).std(1).tolist() == pytest.approx([1, 1], abs=0.06)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("smooth", [None, "frequency"])
def test_a_16_bit_default_dtype_only_rounds_the_init(dtype, smooth):
    def weight():
        torch.manual_seed(0)
        return LongConv(2, 2**17, smooth=smooth).conv.kernel.weight

    expected = weight().to(dtype)
    torch.set_default_dtype(dtype)
    try:
        assert torch.equal(weight(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_squash_may_be_a_numpy_number():
    kernel = LongConv(2, 64, squash=np.float32(2**-7)).conv.kernel
    assert torch.equal(kernel() != 0, kernel.weight.abs() > 2**-7)


def test_a_squash_that_kills_every_tap_warns():
    with pytest.warns(UserWarning, match="never learn"):
        LongConv(8, 64, squash=0.1)


def test_implicit_taps_follow_their_definition():
    kernel = LongConv(3, 40, kernel="implicit", squash=0.1, dtype=torch.float64).conv.kernel
    p = {name: value.numpy() for name, value in kernel.state_dict().items()}
    decay, columns = np.exp(p["log_decay"]), []
    for j in range(40):
        features = np.sin(p["frequency"] * math.log(1 + j) + p["phase"])
        tap = p["output_weight"] @ np.sin(p["hidden_weight"] @ features + p["hidden_bias"])
        tap = np.sign(tap) * np.maximum(np.abs(tap) - 0.1, 0)
        columns.append(tap * np.exp(-decay * j) / (1 + j))
    assert relative_error(kernel(), torch.from_numpy(np.stack(columns, 1))) < FP64


@every_kind
def test_an_implicit_layer_is_a_direct_layer_with_the_same_taps(kind):
    implicit = make(kind, kernel="implicit", bidirectional=True)
    direct = make(kind, squash=0, bidirectional=True)
    weights = implicit.state_dict()
    for name, module in implicit.named_modules():
        if name.endswith("kernel"):
            weights[f"{name}.weight"] = module()
    direct.load_state_dict({name: weights[name] for name in direct.state_dict()})
    x = sequence(2, 31)
    assert relative_error(implicit(x), formula(direct, x)) < FP64


@every_kind
def test_implicit_parameters_do_not_depend_on_the_length(kind):
    short, long = (make(kind, max_len, kernel="implicit") for max_len in (16, 2**24))
    long.load_state_dict(short.state_dict())
    x = sequence(2, 16)
    assert relative_error(long(x), short(x)) < FP64


def test_an_implicit_kernel_is_computed_in_fp32_in_a_16_bit_layer():
    kernel = LongConv(4, 3000, kernel="implicit", dtype=torch.bfloat16).conv.kernel
    with torch.autocast("cpu", torch.bfloat16):
        taps = kernel()
    assert relative_error(taps, kernel.double()()) < FP32


def test_an_implicit_kernel_learns_sharp_near_taps_and_a_long_tail():
    kernel, delays = LongConv(3, 256, kernel="implicit").conv.kernel, torch.arange(256)
    target = torch.stack([delays == 0, delays == 2, 0.15 * torch.exp(-delays / 64)])
    optimizer = torch.optim.Adam(kernel.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        (kernel() - target).square().sum().backward()
        optimizer.step()
    for taps, wanted in zip(kernel(), target, strict=True):
        assert relative_error(taps, wanted) < 0.2
