"""`FlopCounterMode` counts the ops."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lswm_kernels import fft_conv, lswm


def count(function, *leaves):
    """The forward's FLOPs, and the backward's."""
    with FlopCounterMode(display=False) as forward:
        y = function(*leaves)
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_long_convolution_counts_its_transforms(device):
    u, kernel = torch.ones(3, 4, 512, device=device), torch.ones(2, 512, device=device)
    transform, product = 2.5 * 1024 * 10, 3 * 1024
    forward = (2 * 12 + 2) * transform + 12 * product
    assert count(fft_conv, u.requires_grad_(), kernel) == (forward, forward)
    both = (3 * 12 + 2 * 2) * transform + 2 * 12 * product
    assert count(fft_conv, u, kernel.requires_grad_()) == (forward, both)
    # An activation's slope needs the convolution again.
    assert count(lambda *x: fft_conv(*x, activation="silu"), u, kernel.detach())[1] > forward


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("heads", [(), (2,)])
def test_the_recurrence_counts_the_products_of_its_reference(device, heads):
    width = 4 if heads else 8
    x = torch.ones(3, 5, 8, device=device, requires_grad=True)
    weight, bias = x.new_ones(*heads, 6, width, width), x.new_ones(*heads, 6, width)

    def passes(**options):
        return [
            n / (2 * 6 * 8 * width * 15) for n in count(lambda: lswm(x, weight, bias, **options)[0])
        ]

    assert passes() == passes(backend="reference") == [1, 1]
    weight.requires_grad_()
    assert passes() == passes(backend="reference") == [1, 2]
    assert passes(recompute=True) == [1, 3]


def test_a_short_convolution_counts_as_conv1d_does():
    u, kernel = torch.ones(3, 4, 512, requires_grad=True), torch.ones(4, 3)
    depthwise = count(lambda: torch.conv1d(u, kernel[:, None], padding=1, groups=4))
    assert count(fft_conv, u, kernel) == depthwise
