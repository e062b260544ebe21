"""`LSWM` and `LSWMEncoder`, against stacks of the reference written out by hand."""

import copy
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from lswm_kernels import LSWM, LSWMEncoder, lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.layers.init import output_gain
from lswm_kernels.recurrence.reference import gate
from tests.recurrence.problems import DATA


def lively(*sizes, **options):
    """In float64, with weights large enough that every term matters."""
    layer = LSWM(*sizes, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def by_hand(layer, x, state=None):
    """One unpadded row [T, input_size]; state is [5, cells, hidden]."""
    directions, finals = 1 + layer.bidirectional, []
    gain = output_gain("balanced")
    gains = torch.tensor([gain, 1, 1, 1, 1], dtype=x.dtype)[:, None, None]
    state = None if state is None else state / gains
    for first in range(0, len(layer.cells), directions):
        outputs = []
        for back in range(directions):
            cell = layer.cells[first + back]
            u = x if cell.projection is None else cell.projection(x)
            heads = (u * cell.input_scale[0]).unflatten(1, (layer.heads, -1))
            mean_square = heads.square().mean(2, keepdim=True)
            u = (heads / (1 + mean_square / 0.7**2).sqrt()).flatten(1)
            before = None if state is None else list(state[:, first + back, None])
            flip = [0] if back else []
            inputs = (u.flip(flip)[None], cell.weight, cell.bias + cell.offset, before)
            y, final = lswm(*inputs, backend="reference")
            outputs.append(y[0].flip(flip))
            finals.append(torch.cat(final))
        x = torch.cat(outputs, 1) + (x if first else 0)
    return gain * x, gains * torch.stack(finals, 1)


def close(actual, expected):
    actual = torch.stack(actual) if isinstance(actual, tuple) else actual
    return relative_error(actual, expected) < 1e-11


@pytest.mark.parametrize(
    ("layers", "heads", "both"), [*itertools.product((1, 2), (1, 2), (False, True))]
)
@pytest.mark.parametrize("batch_first", [True, False])
def test_padded_rows_are_as_each_alone(layers, heads, both, batch_first):
    layer = lively(3, 4, layers, heads=heads, bidirectional=both, batch_first=batch_first)
    x, lengths, state = randn(4, 4, 3), [0, 1, 3, 4], randn(5, len(layer.cells), 4, 4)
    for row, length in enumerate(lengths):
        x[row, length:] = torch.nan
    y, final = layer(x if batch_first else x.transpose(0, 1), tuple(state), lengths)
    assert y.is_contiguous() and final.h.is_contiguous()
    y, final = y if batch_first else y.transpose(0, 1), torch.stack(final)
    loss = 0
    for row, length in enumerate(lengths):
        y_alone, final_alone = by_hand(layer, x[row, :length], state[:, :, row])
        assert close(y[row, :length], y_alone) and close(final[:, :, row], final_alone)
        assert not y[row, length:].any()
        loss = loss + y_alone.square().sum() + final_alone.sum()
    parameters = list(layer.parameters())
    gradients = torch.autograd.grad(y.square().sum() + final.sum(), parameters)
    assert all(map(close, gradients, torch.autograd.grad(loss, parameters)))


@pytest.mark.parametrize("lengths", [None, [6]])
@pytest.mark.parametrize("both", [False, True])
def test_packed_documents_do_not_see_each_other(both, lengths):
    layer, x = lively(3, 4, 2, bidirectional=both), randn(1, 7, 3)
    resets = torch.tensor([[1, 0, 1, 1, 0, 0, 1]]).bool()
    y, _ = layer(x, lengths=lengths, resets=resets)
    for document in [slice(0, 2), slice(2, 3), slice(3, 6)]:
        assert close(y[0, document], by_hand(layer, x[0, document])[0])


@pytest.mark.parametrize("lengths", [[2, 5, 1, 5], [5, 3, 3]])
def test_packed_sequence(lengths):
    layer = lively(3, 4, 2, bidirectional=True, batch_first=False)
    rows, state = [randn(length, 3) for length in lengths], randn(5, 4, len(lengths), 4)
    packed = pack_sequence(rows, enforce_sorted=lengths == sorted(lengths, reverse=True))
    y, final = layer(packed, tuple(state))
    for index, (row, y_row) in enumerate(zip(rows, unpack_sequence(y), strict=True)):
        y_alone, final_alone = by_hand(layer, row, state[:, :, index])
        assert close(y_row, y_alone) and close(torch.stack(final)[:, :, index], final_alone)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("given", ["state", "lengths", "resets"])
def test_a_forgotten_batch_first_is_named(batch_first, given):
    layer, rows, steps = LSWM(3, batch_first=batch_first), 2, 5
    x = torch.zeros(steps, rows, 3) if batch_first else torch.zeros(rows, steps, 3)
    arguments = {
        "state": layer.initial_state(rows),
        "lengths": [steps] * rows,
        "resets": torch.zeros(rows, steps, dtype=torch.bool),
    }
    with pytest.raises(ValueError, match=f"build the layer with batch_first={not batch_first}"):
        layer(x, **{given: arguments[given]})


def test_the_plain_stack_is_lswm_after_lswm():
    layer = lively(4, 4, 2, init="published", residual=False, input_limit=None)
    expected = x = randn(2, 5, 4)
    for cell in layer.cells:
        expected, _ = lswm(expected, cell.weight, cell.bias)
    assert torch.equal(layer(x)[0], expected)
    assert list(layer.buffers()) == list(LSWMEncoder(5, 4, num_layers=2).buffers()) == []


def test_lengths_are_read_once_for_all_layers():
    """On a GPU, each read makes the host wait."""
    encoder = LSWMEncoder(9, 4, num_layers=3, bidirectional=True)
    with torch.profiler.profile() as profile:
        encoder(torch.randint(9, (2, 6)), torch.tensor([6, 2])).sum().backward()
    assert [event.name for event in profile.events()].count("aten::item") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_on_every_backend(backend, dtype):
    """The input is so large that its square would overflow fp16."""
    layer = LSWM(48, heads=2, backend=backend.name, dtype=dtype)
    x, dy = (300 * torch.randn(2, 5, 48)).to(dtype), (100 * torch.randn(2, 5, 48)).to(dtype)

    def results(layer, like):
        leaves = [x.to(like).requires_grad_(), *layer.to(like).parameters()]
        y, _ = layer(leaves[0])
        return y, *torch.autograd.grad(y, leaves, dy.to(like))

    found = [result.cpu() for result in results(layer, x.to(backend.device))]
    layer.backend = "reference"
    exact = results(layer, x.double())
    assert max(map(relative_error, found, exact)) < max(1e-5, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_gradients_through_the_input_limit(backend):
    layer, x = lively(4, 4, heads=2, backend=backend), (3 * randn(2, 3, 4)).requires_grad_()
    x.data[0, 1] = 0
    assert torch.autograd.gradcheck(lambda x: layer(x)[0], x)
    if backend == "reference":
        assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_input_whose_squares_overflow_is_limited_like_any_other(backend, dtype):
    check_huge_input(LSWM(48, heads=2, backend=backend.name, device=backend.device, dtype=dtype))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_reference_limits_huge_input(compiled):
    layer = LSWM(48, heads=2, backend="reference")
    if compiled:
        layer.compile(fullgraph=True, backend="aot_eager")
    check_huge_input(layer)


def check_huge_input(layer):
    like = layer.cells[0].weight
    sizes = torch.tensor([1, 1e9, 1e18, 1e19, 1e30, 3e38], dtype=torch.float64)[:, None, None]
    x, dy = (sizes * (2 * torch.rand(6, 3, 48) - 1)).to(like), torch.randn(6, 3, 48).to(like)
    exact = LSWM(48, heads=2, backend="reference", dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())

    def results(layer, x):
        y, _ = layer(x.requires_grad_())
        return y.cpu(), torch.autograd.grad(y, x, dy.to(y))[0].cpu()

    (y, dx), (exact_y, exact_dx) = results(layer, x), results(exact, x.detach().cpu().double())
    limit = max(1e-5, 4 * torch.finfo(like.dtype).eps)
    assert max(map(relative_error, y, exact_y)) < limit
    # The last row's gradient is a denormal.
    assert max(map(relative_error, dx[:-1], exact_dx[:-1])) < limit and dx.isfinite().all()


@pytest.mark.parametrize("backend", [None, "reference"])
def test_float64_input_whose_squares_overflow(backend):
    layer, x = lively(4, 4, backend=backend), randn(2, 3, 4)
    assert close(layer(1e300 * x)[0], layer(1e8 * x)[0])


@pytest.mark.parametrize("byte", [2, 255])
def test_any_nonzero_byte_is_a_reset(byte):
    layer, x = lively(3, 4, bidirectional=True), randn(2, 70, 3)
    resets = torch.rand(2, 70) < 0.2
    viewed = (byte * resets.to(torch.uint8)).view(torch.bool)
    assert torch.equal(layer(x, resets=viewed)[0], layer(x, resets=resets)[0])


def test_numpy_sizes_and_lengths():
    layer, x = lively(np.int64(3), np.int32(4)), randn(2, 5, 3)
    assert close(layer(x, lengths=np.array([5, 2]))[0], layer(x, lengths=[5, 2])[0])


def test_unbatched():
    layer, x, state = lively(3, 4, 2, bidirectional=True), randn(5, 3), randn(5, 4, 4)
    assert all(map(close, layer(x, tuple(state)), by_hand(layer, x, state)))
    assert close(layer(x, lengths=2)[0][:2], by_hand(layer, x[:2])[0])


@pytest.mark.parametrize("options", [{}, {"batch_first": False}, {"num_layers": 2}])
@pytest.mark.parametrize("input_size", [3, 4])
@torch.no_grad()
def test_streaming_equals_the_whole(options, input_size):
    layer, x = lively(input_size, 4, **options), randn(5, 5, input_size)
    time = int(layer.batch_first)
    expected, final = layer(x)
    first, *rest = x.split(1, time)
    y, state = layer(first)
    for x_t in rest:
        y_t, state = layer(x_t, state)
        y = torch.cat([y, y_t], time)
    assert close(y, expected) and close(state, torch.stack(final)) and state.h.is_contiguous()


def test_shapes_are_those_of_nn_lstm():
    options = {"num_layers": 3, "bidirectional": True, "batch_first": False}
    layer, x = LSWM(5, 6, **options), torch.randn(7, 2, 5)
    layer.flatten_parameters()
    (y, state), (y_lstm, (h, _)) = layer(x), nn.LSTM(5, 6, **options)(x)
    assert y.shape == y_lstm.shape and all(field.shape == h.shape for field in state)


def test_a_projection_only_where_widths_differ():
    def projected(*sizes, **options):
        return [cell.projection is not None for cell in LSWM(*sizes, **options).cells]

    assert projected(4, 4, 2) == [False, False]
    assert projected(3, 4, 2) == [True, False]
    assert projected(4, 4, 2, bidirectional=True) == [False, False, True, True]


def test_dropout_is_between_layers_and_only_in_training():
    layer, x = lively(4, 4, 2, dropout=0.5), randn(1, 6, 4)
    expected, final = by_hand(layer, x[0])
    y, state = layer(x)
    assert y.all() and not close(y[0], expected) and close(state.h[0, 0], final[0, 0])
    assert close(layer.eval()(x)[0][0], expected)
    layer(x)[0].sum().backward()
    assert layer.cells[0].weight.grad.any()


def test_published_init():
    cell = LSWM(256, heads=4, init="published").cells[0]
    assert cell.weight.abs().max().item() == pytest.approx(64**-0.5, rel=1e-2)
    assert (cell.bias[:, 0] == 3).all() and not cell.bias[:, [1, 5]].any()
    assert cell.bias[:, 2:5].std().item() == pytest.approx((3 * 64) ** -0.5, rel=0.1)
    assert sum(p.numel() for p in LSWMEncoder(18, 128).parameters()) == 101_632


def test_long_memory_init_spans_short_and_long_memories():
    memory = 1 / (1 - gate(LSWM(512, init="long_memory").cells[0].bias[0].double()))
    assert memory.min() < 10 and memory.max() > 3000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_size": 0}, ValueError, "input_size must be at least 1"),
        ({"hidden_size": 4.0}, TypeError, "hidden_size must be an integer"),
        ({"heads": 3}, ValueError, "heads must divide hidden_size"),
        ({"dropout": 2}, ValueError, "dropout must be between"),
        ({"init": "xavier"}, ValueError, "init must be one of"),
        ({"input_limit": 0}, ValueError, "input_limit must be a positive number or None"),
        ({"output_gain": 0}, ValueError, "output_gain must be a positive number or None"),
        ({"output_gain": torch.inf}, ValueError, "output_gain must be finite"),
        ({"residual": "yes"}, ValueError, "residual must be one of"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        LSWM(**{"input_size": 4} | options)


@pytest.mark.parametrize("steps", [1, 3])
@torch.no_grad()
def test_bad_calls(steps):
    layer, x = LSWM(3, 4), torch.zeros(2, steps, 3)
    state = layer(x)[1]
    with pytest.raises(ValueError, match=r"x must have shape \[B, T, 3\]"):
        layer(torch.zeros(2, steps, 4), state)
    with pytest.raises(TypeError, match=r"x must have dtype torch\.float32"):
        layer(x.double(), state)
    with pytest.raises(ValueError, match=r"five fields.*LSTM's \(h, c\).*initial_state"):
        layer(x, state[:2])
    with pytest.raises(TypeError, match="state must be an LSWMState or None, got Tensor"):
        layer(x, state.h)
    with pytest.raises(ValueError, match=r"state.h must have shape \[1, 2, 4\]"):
        layer(x, [field[0] for field in state])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(native, dtype):
    layer = LSWM(8, 16, 2, bidirectional=True, backend=native.name, device=native.device)
    x = torch.randn(3, 20, 8, device=native.device)
    with torch.autocast(native.device, dtype):
        y, state = layer(x)
    y.float().square().sum().mul(1e4).backward()
    assert (y.dtype, state.c.dtype) == (dtype, torch.float32)
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())
    assert relative_error(y, layer(x)[0]) < 4 * torch.finfo(dtype).eps


def test_compiles_whole():
    layer = lively(3, 4, 2, bidirectional=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for steps in (3, 5):
        x, lengths = randn(2, steps, 3), torch.tensor([steps, 2])
        state = tuple(randn(5, 4, 2, 4))
        assert close(compiled(x, state, lengths)[0], layer(x, state, lengths)[0])


def test_an_exported_layer_saves_runs_and_trains():
    layer, file = lively(3, 4), io.BytesIO()
    with torch.no_grad():
        shapes = [{0: torch.export.Dim("rows"), 1: torch.export.Dim("steps")}]
        torch.export.save(
            torch.export.export(layer, (randn(2, 5, 3),), dynamic_shapes=shapes), file
        )
    loaded, x = (
        torch.export.load(io.BytesIO(file.getvalue())).module(),
        randn(3, 9, 3).requires_grad_(),
    )
    assert close(loaded(x)[0], layer(x)[0])
    assert close(*(torch.autograd.grad(model(x)[0].sum(), x)[0] for model in (loaded, layer)))


def test_copies_and_pickles():
    layer, x, file = lively(3, 4, 2), randn(2, 5, 3), io.BytesIO()
    torch.save(layer, file)
    for twin in (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(twin(x)[0], layer(x)[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_encoder_reads_each_row_to_its_length(batch_first):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": batch_first}
    encoder, tokens = LSWMEncoder(9, 4, dtype=torch.float64, **options), torch.randint(9, (2, 6))
    tokens[1, 2:] = -100
    padded, alone = (part if batch_first else part.T for part in (tokens, tokens[1:, :2]))
    assert close(encoder(padded, [6, 2])[1], encoder(alone)[0])
    with pytest.raises(IndexError):
        encoder(padded, [6, 3])


def test_the_authors_checkpoint_loads_inside_another_model():
    authors = torch.load(DATA / "published_lswm.pt", weights_only=True)["state_dict"]
    model, nested = nn.Sequential(LSWMEncoder(18, 24)), {f"0.{k}": v for k, v in authors.items()}
    model.load_state_dict(nested)
    assert torch.equal(model[0].lswm.cells[0].weight[3], authors["W_k.weight"])
    assert "0.W_k.weight" in nested
