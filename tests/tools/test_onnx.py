"""onnxruntime reproduces an exported layer at other lengths."""

import pytest
import torch

from lswm_kernels import LSWM, H3Conv, LongConv, LSWMState, fft_conv
from lswm_kernels._core.tensors import relative_error
from tests.conv.problems import random_problem
from tests.tools.models import (
    MAX_LEN,
    TOLERANCE,
    WIDTH,
    Padded,
    build,
    dynamic_shapes,
    every_layer,
    sequence,
)

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def exported(module, example, shapes):
    """A function of tensors that runs the ONNX model."""
    model = torch.onnx.export(
        module.eval(), example, dynamic_shapes=shapes, verbose=False
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def check_layer(layer):
    run = exported(layer, (sequence(2, 9),), dynamic_shapes())
    for x in (sequence(3, 5), sequence(1, 1), sequence(2, 333)):
        assert relative_error(run(x), layer(x)) < TOLERANCE


@every_layer
def test_a_layer(name):
    check_layer(build(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (H3Conv, {"smooth": "time"}),
        (LongConv, {"kernel": "implicit"}),
        (LongConv, {"smooth": "frequency"}),
    ],
    ids=str,
)
def test_a_convolution_layers_options(kind, options):
    check_layer(kind(WIDTH, MAX_LEN, **options))


@pytest.mark.parametrize(
    ("kind", "options", "length"),
    [
        (H3Conv, {"head_dim": 2}, 9),
        (LongConv, {"channels": 2}, 9),
        pytest.param(
            H3Conv, {"head_dim": 2, "bidirectional": True}, 1, marks=pytest.mark.exhaustive
        ),
        pytest.param(H3Conv, {"kernel": "implicit"}, 1, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_an_example_of_one_row_exports_for_any_batch(kind, options, length):
    layer, batch = kind(WIDTH, MAX_LEN, **options), torch.export.Dim("batch")
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    example = sequence(1, length), torch.tensor([length])
    run = exported(layer, example, ({0: batch, 1: torch.export.Dim("length")}, {0: batch}))
    for x, lengths in ((sequence(3, 20), [0, 20, 13]), (sequence(1, 1), [1])):
        assert relative_error(run(x, torch.tensor(lengths)), layer(x, lengths)) < TOLERANCE


@pytest.mark.exhaustive
def test_a_convolutions_resets_are_refused_and_not_ignored():
    x = sequence(2, 9)
    with pytest.raises(torch.onnx.OnnxExporterError, match="fft_conv"):
        torch.onnx.export(build("LongConv"), (x,), kwargs={"resets": x[..., 0] > 0}, verbose=False)


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = LSWM(WIDTH, batch_first=False)

    def forward(self, x, state, lengths, resets):
        y, final = self.rnn(x, state.unbind(), lengths, resets)
        return torch.cat([y, *final])


@pytest.mark.exhaustive
def test_the_recurrence_with_a_state_lengths_and_resets():
    def inputs(rows, steps):
        state, lengths = torch.randn(5, 1, rows, WIDTH), torch.linspace(0, steps, rows).long()
        return sequence(steps, rows), state, lengths, torch.rand(rows, steps) < 0.1

    module, rows, steps = Stream(), torch.export.Dim("rows"), torch.export.Dim("steps")
    shapes = ({0: steps, 1: rows}, {2: rows}, {0: rows}, {0: rows, 1: steps})
    run, tensors = exported(module, inputs(2, 9), shapes), inputs(3, 100)
    assert relative_error(run(*tensors), module(*tensors)) < TOLERANCE


def test_a_stack_with_its_state_after_an_export_at_a_fixed_length():
    """Every loop in a process once took its sizes from the first."""
    layer, rows = LSWM(WIDTH, WIDTH, 2), torch.export.Dim("rows")
    exported(LSWM(WIDTH), (sequence(2, 9),), ({0: rows},))

    def inputs(rows, steps):
        return sequence(rows, steps), layer(sequence(rows, 3))[1].detach()

    shapes = (*dynamic_shapes(), LSWMState(*[{1: torch.export.Dim("batch")}] * 5))
    run, (x, state) = exported(layer, inputs(2, 9), shapes), inputs(3, 20)
    assert relative_error(run(x, *state), layer(x, state)[0]) < TOLERANCE


@pytest.mark.exhaustive
def test_both_directions_with_lengths():
    layer, any_size = Padded(), torch.export.Dim.DYNAMIC
    example = sequence(2, 9), torch.tensor([9, 4])
    run = exported(layer, example, ({0: any_size, 1: any_size}, {0: any_size}))
    x, lengths = sequence(3, 20), torch.tensor([0, 20, 13])
    assert relative_error(run(x, lengths), layer(x, lengths)) < TOLERANCE


class Gated(torch.nn.Module):
    def __init__(self, circular):
        super().__init__()
        self.circular = circular

    def forward(self, u, kernel, skip, pre_gate, post_gate, reverse_kernel, bias):
        options = {"pre_gate": pre_gate, "post_gate": post_gate, "bias": bias}
        options["activation"] = "silu" if self.circular else "gelu"
        return fft_conv(
            u, kernel, skip, **options, reverse_kernel=reverse_kernel, circular=self.circular
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("circular", [False, True])
def test_fft_conv_with_kernels_of_any_length(circular):
    def inputs(*sizes):
        return tuple(random_problem(2, 6, *sizes).activated(None).shared(3).inputs.values())

    any_size, module = torch.export.Dim.DYNAMIC, Gated(circular)
    rows, taps = {2: any_size}, {1: any_size}
    run = exported(module, inputs(9, 7, 5), (rows, taps, None, rows, rows, taps, None))
    for tensors in (inputs(16, 16, 16), inputs(5, 40, 23), inputs(1000, 3, 900)):
        assert relative_error(run(*tensors), module(*tensors)) < TOLERANCE


@pytest.mark.exhaustive
def test_a_convolution_layer_with_lengths():
    layer, any_size = build("LongConv"), torch.export.Dim.DYNAMIC
    example = sequence(2, 9), torch.tensor([9, 4])
    run = exported(layer, example, ({0: any_size, 1: any_size}, {0: any_size}))
    x, lengths = sequence(3, 20), torch.tensor([0, 20, 13])
    assert relative_error(run(x, lengths), layer(x, lengths)) < TOLERANCE
