"""What `forward` computes."""

import itertools

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from tests.conv.layers.oracle import (
    FP32,
    FP64,
    WIDTH,
    every_kind,
    formula,
    gradients,
    make,
    sequence,
)

both_ways = pytest.mark.parametrize("bidirectional", [False, True])


@every_kind
@both_ways
@pytest.mark.parametrize("length", [1, 7, 20, 53])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, FP32), (torch.float64, FP64)])
def test_output_and_gradients_match_the_formula(kind, bidirectional, length, dtype, tolerance):
    layer = make(kind, 20, dtype, bidirectional=bidirectional, squash=0.02)
    x = sequence(3, length, dtype).requires_grad_()
    y, expected = layer(x), formula(layer, x)
    assert y.dtype == dtype
    assert relative_error(y, expected) < tolerance
    inputs = [x, *layer.parameters()]
    for actual, wanted in zip(gradients(y, inputs), gradients(expected, inputs), strict=True):
        assert relative_error(actual, wanted) < tolerance


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"smooth": "time"}, {"smooth": "frequency"}, {"kernel": "implicit"}], ids=str
)
def test_a_shorter_input_gives_the_prefix(kind, options):
    layer, x = make(kind, 20, **options), sequence(2, 45)
    whole = layer(x)
    for length in (1, 2, 9, 19, 20, 21):
        assert relative_error(layer(x[:, :length]), whole[:, :length]) < FP64


@every_kind
@both_ways
def test_a_padded_batch_equals_each_row_alone(kind, bidirectional):
    layer, lengths = make(kind, 8, bidirectional=bidirectional), [0, 1, 5, 12]
    x = sequence(4, 12)
    for row, length in enumerate(lengths):
        x[row, length:] = torch.nan
    x.requires_grad_()
    y = layer(x, torch.tensor(lengths))
    alone = torch.zeros_like(y)
    for row, length in enumerate(lengths[1:], 1):
        alone[row, :length] = formula(layer, x[row : row + 1, :length])[0]
    assert relative_error(y, alone) < FP64
    assert torch.equal(layer(x, lengths), y)
    inputs = [x, *layer.parameters()]
    for actual, wanted in zip(gradients(y, inputs), gradients(alone, inputs), strict=True):
        assert relative_error(actual, wanted) < FP64


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True}, {"bidirectional": True, "butterfly": True}], ids=str
)
def test_packed_documents_equal_each_alone(kind, options):
    layer, x = make(kind, 8, **options), sequence(2, 60).requires_grad_()
    for name, parameter in layer.named_parameters():
        if "butterfly" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    rows, resets = [[5, 1, 54], [41, 9]], torch.zeros(2, 60, dtype=torch.bool)
    alone = torch.zeros_like(x)
    for row, sizes in enumerate(rows):
        for end, size in zip(itertools.accumulate(sizes), sizes, strict=True):
            resets[row, end - size] = True
            alone[row, end - size : end] = layer(x[row : row + 1, end - size : end])[0]
    y = layer(x, [60, 50], resets=resets)
    assert relative_error(y, alone) < FP64
    inputs = [x, *layer.parameters()]
    for actual, wanted in zip(gradients(y, inputs), gradients(alone, inputs), strict=True):
        assert relative_error(actual, wanted) < FP64
    spoiled = x.detach().index_put((torch.tensor(0), torch.tensor(5)), x.new_tensor(torch.nan))
    same = (layer(spoiled, [60, 50], resets=resets) == y).all(2)
    assert same.logical_not().nonzero().tolist() == [[0, 5]]


@every_kind
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "implicit"}, {"bidirectional": True, "butterfly": True}], ids=str
)
def test_empty_input(kind, shape, options):
    layer, x = make(kind, **options), sequence(*shape).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@every_kind
def test_strided_input(kind):
    layer, x = make(kind), torch.randn(2 * WIDTH, 30, 3).double().permute(2, 1, 0)[:, ::2, ::2]
    assert relative_error(layer(x), formula(layer, x)) < FP64


@every_kind
def test_nan_in_one_sample_spares_the_others(kind):
    layer, x = make(kind), sequence(3, 9)
    x[0, 4, 1] = torch.nan
    assert relative_error(layer(x)[1:], formula(layer, x[1:])) < FP64


@every_kind
def test_the_backend_is_passed_on(kind):
    x = sequence(2, 9)
    layer = make(kind, backend="reference")
    assert relative_error(layer(x), formula(layer, x)) < FP64
    layer.backend = "abacus"
    with pytest.raises(ValueError, match="backend must be one of"):
        layer(x)


def test_dropout_acts_only_in_training():
    layer, x = make("longconv", dropout=0.5), sequence(2, 9)
    assert relative_error(layer(x), formula(layer, x)) > 0.1
    assert relative_error(layer.eval()(x), formula(layer, x)) < FP64
