"""Running a layer at another sampling rate."""

import math

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers.resampling import resample
from tests.conv.layers.oracle import FP64, WIDTH, every_kind, formula, make, sequence

MAX_LEN, DURATION = 48, 384
# H3's biases switch on at the ends of the input, and a step is not band-limited.
SETTLED = slice(2 * MAX_LEN + 24, DURATION - 2 * MAX_LEN - 24)


def band_limited(rate, top_frequency=1 / 32):
    """The same smooth burst at any rate; frequencies are in cycles per sample at rate 1."""
    generator = torch.Generator().manual_seed(0)
    frequency, phase = torch.rand(2, 8, 1, WIDTH, generator=generator, dtype=torch.float64)
    time = torch.arange(round(DURATION * rate), dtype=torch.float64)[:, None] / rate
    tones = torch.sin(2 * math.pi * (top_frequency * frequency * time + phase)).sum(0) / 2
    return (tones * torch.sin(math.pi * time / DURATION) ** 4)[None]


@every_kind
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"kernel": "implicit"}], ids=str)
def test_half_the_rate_matches_the_subsampled_output_only_with_resampling(kind, options):
    layer, x = make(kind, MAX_LEN, **options), band_limited(1)
    settled = slice(None) if "longconv" in kind else slice(SETTLED.start // 2, SETTLED.stop // 2)
    expected = layer(x)[:, ::2][:, settled]
    assert relative_error(layer(x[:, ::2], rate=0.5)[:, settled], expected) < 1e-3
    assert relative_error(layer(x[:, ::2])[:, settled], expected) > 0.05


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("samples", "per"), [(1, 3), (2, 3), (3, 2)])
def test_fractional_rates(bidirectional, samples, per):
    layer, rate = make("longconv", MAX_LEN, bidirectional=bidirectional), samples / per
    expected = formula(layer, band_limited(1))[:, ::per]
    assert relative_error(layer(band_limited(rate), rate=rate)[:, ::samples], expected) < 1e-3


@every_kind
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_whole_multiple_of_the_rate_is_exact_for_any_signal(kind, bidirectional):
    layer, x = make(kind, 10, bidirectional=bidirectional), sequence(2, 60)
    assert relative_error(layer(x, rate=3)[:, ::3], formula(layer, x[:, ::3])) < FP64


@pytest.mark.parametrize("rate", [0.01, 0.37, 0.5, 2.5])
@pytest.mark.parametrize("length", [1, 2, 30])
def test_a_resampled_kernel_keeps_its_gain_and_its_mean_delay(rate, length):
    kernel = torch.rand(3, length, dtype=torch.float64)
    resampled, _ = resample(kernel, None, rate)
    delay = (resampled * torch.arange(resampled.shape[1])).sum(1) / rate
    assert relative_error(resampled.sum(1), kernel.sum(1)) < FP64
    assert relative_error(delay, (kernel * torch.arange(length)).sum(1)) < FP64


def test_resampling_stays_on_the_device_of_the_taps():
    devices = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                devices.add(result.device.type)
            return result

    with Watch():
        resample(*torch.empty(2, 3, 8, device="meta"), 0.5)
    assert devices == {"meta"}


@pytest.mark.parametrize("rate", [0.3, 1.5])
def test_a_resampled_layer_is_causal_and_differentiable(rate):
    layer, x = make("longconv", 8, squash=0), sequence(1, 12)
    assert relative_error(layer(x[:, :4], rate=rate), layer(x, rate=rate)[:, :4]) < FP64

    def output(weight):
        return torch.func.functional_call(layer, {"conv.kernel.weight": weight}, x, {"rate": rate})

    assert torch.autograd.gradcheck(output, layer.conv.kernel.weight, fast_mode=True)
