"""`Block`, `LanguageModel` and their decoders."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from lswm_kernels import LSWM, H3Conv, LongConv, parameter_groups
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.models import MIXERS, Block, LanguageModel

VOCABULARY, TOLERANCE = 11, 1e-10


@pytest.fixture
def model():
    """Its kernels are shorter than its input, and large enough that every term shows."""
    model = LanguageModel(VOCABULARY, 8, MIXERS, max_len=6, heads=2).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def tokens(*shape):
    return torch.randint(VOCABULARY, shape)


@pytest.mark.parametrize(
    "mixer", [LSWM(8, 4, bidirectional=True), LongConv(8, 5), H3Conv(8, 5)], ids=type
)
def test_a_block_is_its_formula(mixer):
    block, x = Block(mixer.double()), torch.randn(2, 7, 8, dtype=torch.float64)
    mixed = mixer(block.norm(x))
    middle = x + (mixed[0] if isinstance(mixer, LSWM) else mixed)
    assert relative_error(block(x), middle + block.mlp(middle)) < TOLERANCE
    assert relative_error(Block(mixer, mlp_ratio=0)(x), middle) < TOLERANCE


def test_packed_and_padded_documents_are_as_if_alone(model):
    row, resets = tokens(1, 20), torch.arange(20)[None] == 7
    apart = torch.cat([model(row[:, :7]), model(row[:, 7:16])], 1)
    assert relative_error(model(row, [16], resets)[:, :16], apart) < TOLERANCE
    assert relative_error(model(row)[:, :7], apart[:, :7]) < TOLERANCE


@torch.no_grad()
def test_requests_join_pause_and_move(model):
    first, second = tokens(2, 15)
    expected, decoder = model(torch.stack([first, second])), model.decoder(3)
    for parameter in model.parameters():
        parameter.zero_()  # the decoder has its own copy
    decoder.prefill(tokens(3, 4))
    decoder.reset()
    padded = torch.stack([first[:9], second[:9].masked_fill(torch.arange(9) >= 2, -100)])
    logits = decoder.prefill(padded, lengths=[9, 2], slots=[2, 0])
    assert relative_error(logits[0], expected[0, :9]) < TOLERANCE and not logits[1, 2:].any()
    logits = decoder(torch.tensor([second[2], -1, -1]), active=[True, False, False])
    assert relative_error(logits[0], expected[1, 2]) < TOLERANCE and not logits[1:].any()
    decoder.reorder([2, 0, 2])
    for t in range(5):
        logits = decoder(torch.stack([first[9 + t], second[3 + t], first[9 + t]]))
        assert relative_error(logits, expected[[0, 1, 0], [9 + t, 3 + t, 9 + t]]) < TOLERANCE


def test_a_step_is_one_graph(model):
    torch.compiler.reset()
    row, decoder = tokens(2, 4), model.decoder(2)
    step, active = torch.compile(decoder, backend="aot_eager", fullgraph=True), torch.ones(2).bool()
    logits = torch.stack([step(column, active) for column in row.T], 1)
    assert relative_error(logits, model(row)) < TOLERANCE


def test_with_every_default_it_learns_to_copy():
    model = LanguageModel(VOCABULARY, 32, ["lswm", "h3"], 16)
    optimizer = torch.optim.AdamW(parameter_groups(model, 1e-2), 1e-2)
    for _ in range(100):
        rows = tokens(32, 3).repeat(1, 4)
        cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
        optimizer.step(), optimizer.zero_grad()
    prompt = tokens(20, 3)
    assert (model.decoder(20).sample(prompt, 6, 0) == prompt.repeat(1, 2)).float().mean() > 0.9


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Block(torch.nn.GRU(4, 4)), TypeError, "mixer must be"),
        (lambda: Block(LSWM(4, 8)), ValueError, "as wide as its input"),
        (lambda: Block(LSWM(4, batch_first=False)), ValueError, "batch_first=True"),
        (lambda: LanguageModel(9, 4, "lswm"), ValueError, "a name for each block"),
        (lambda: LanguageModel(9, 4, ["gru"]), ValueError, "each of mixers must be one of"),
        (
            lambda: LanguageModel(9, 4, ["h3"])(torch.ones(1, 3)),
            TypeError,
            "tokens must have dtype",
        ),
        (lambda: LanguageModel(9, 4, ["h3"]).decoder(2)(tokens(3)), ValueError, r"shape \[2\]"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
