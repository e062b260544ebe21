"""`prefill` and `step`."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.stream import CHUNK
from tests.conv.layers.oracle import (
    FP32,
    FP64,
    KINDS,
    WIDTH,
    every_kind,
    formula,
    gradients,
    make,
    sequence,
)


def steps(layer, x, cache):
    outputs = []
    for x_t in x.unbind(1):
        # nn.Linear rounds twice on strided 16-bit input, which would blur the test of accuracy.
        y_t, cache = layer.step(x_t.contiguous(), cache)
        outputs.append(y_t)
    return torch.stack(outputs, 1), cache


def generate(layer, x, prompt, **options):
    y, cache = layer.prefill(x[:, :prompt], **options)
    return torch.cat([y, steps(layer, x[:, prompt:], cache)[0]], 1)


@every_kind
@pytest.mark.parametrize("prompt", [0, 1, 37, 150])
@torch.no_grad()
def test_any_prompt_length(kind, prompt):
    layer, x = make(kind, 100), sequence(2, prompt + 170)
    assert relative_error(generate(layer, x, prompt), formula(layer, x)) < FP64


@pytest.mark.parametrize(
    "max_len", [1, 2, *(size + extra for size in (CHUNK, 8 * CHUNK) for extra in (-1, 0, 1, 2))]
)
@torch.no_grad()
def test_far_past_the_length_of_the_kernel(max_len):
    layer, x = make("longconv", max_len), sequence(1, 3 * max_len + 2 * CHUNK + 5)
    assert relative_error(generate(layer, x, max_len + 3), formula(layer, x)) < FP64


@every_kind
@pytest.mark.parametrize(
    ("options", "rate"),
    [({"smooth": "frequency"}, 1), ({"kernel": "implicit"}, 1), ({}, 0.5), ({}, 1.7)],
    ids=str,
)
@torch.no_grad()
def test_other_kernels_and_rates(kind, options, rate):
    layer, x = make(kind, 50, **options), sequence(2, 110)
    assert relative_error(generate(layer, x, 5, rate=rate), layer(x, rate=rate)) < FP64


@every_kind
@torch.inference_mode()
def test_fp32(kind):
    layer, x = make(kind, 128, torch.float32), sequence(2, 200, torch.float32)
    assert relative_error(generate(layer, x, 9), formula(layer, x)) < FP32


@every_kind
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_steps_in_bf16_are_as_accurate_as_forward(kind, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = make(kind, 128, dtype), sequence(2, 200, dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        stepped, whole = generate(layer, x, 9), layer(x)
    exact = formula(layer, x)
    assert stepped.dtype == torch.bfloat16
    assert relative_error(stepped, exact) < 1.2 * relative_error(whole, exact) < 0.02


@every_kind
@torch.no_grad()
def test_prompts_of_different_lengths(kind):
    layer, lengths = make(kind, 40), [0, 3, 80]
    prompts, rest = sequence(3, 80), sequence(3, 70)
    for row, length in enumerate(lengths):
        prompts[row, length:] = torch.nan
    y, cache = layer.prefill(prompts, lengths)
    stepped, _ = steps(layer, rest, cache)
    assert relative_error(y, layer(prompts, lengths)) < FP64
    for row, length in enumerate(lengths):
        alone = formula(layer, torch.cat([prompts[row, :length], rest[row]])[None])
        assert relative_error(stepped[row], alone[0, length:]) < FP64


@every_kind
@torch.no_grad()
def test_an_old_cache_can_branch(kind):
    layer, stem = make(kind, 100), sequence(2, 60)
    _, cache = steps(layer, stem[:, 10:], layer.prefill(stem[:, :10])[1])
    for saved in (cache, cache, pickle.loads(pickle.dumps(cache))):
        branch = sequence(2, 85)
        expected = formula(layer, torch.cat([stem, branch], 1))[:, 60:]
        assert relative_error(steps(layer, branch, saved)[0], expected) < FP64


@every_kind
@pytest.mark.parametrize(
    "rows",
    [[2, 0, 0, 1], (1,), list(torch.tensor([2, 0])), torch.tensor([True, False, True])],
    ids=str,
)
@torch.no_grad()
def test_selecting_rows(kind, rows):
    layer, stem = make(kind, 100), sequence(3, 50)
    _, cache = steps(layer, stem[:, 10:], layer.prefill(stem[:, :10])[1])
    stem = stem[torch.as_tensor(rows)]
    rest = sequence(len(stem), 60)
    expected = formula(layer, torch.cat([stem, rest], 1))[:, 50:]
    assert relative_error(steps(layer, rest, cache.select(rows))[0], expected) < FP64


@every_kind
@torch.no_grad()
def test_a_batch_whose_rows_have_all_finished(kind):
    layer = make(kind)
    cache = layer.prefill(sequence(2, 3))[1].select([])
    assert steps(layer, sequence(0, CHUNK + 1), cache)[0].shape == (0, CHUNK + 1, WIDTH)


@torch.no_grad()
def test_the_caller_may_reuse_its_buffers():
    layer, x = make("longconv", 64), sequence(2, 150)
    prompt = x[:, :70].clone()
    _, cache = layer.prefill(prompt)
    prompt.zero_()
    buffer, outputs = torch.empty_like(x[:, 0]), []
    for x_t in x[:, 70:].unbind(1):
        y_t, cache = layer.step(buffer.copy_(x_t), cache)
        outputs.append(y_t.clone())
        y_t.zero_()
    assert relative_error(torch.stack(outputs, 1), formula(layer, x)[:, 70:]) < FP64


@every_kind
def test_gradients_flow_through_steps(kind):
    layer, x = make(kind, 70), sequence(2, 110).requires_grad_()
    inputs = [x, *layer.parameters()]
    stepped, expected = generate(layer, x, 7), formula(layer, x)
    for actual, wanted in zip(gradients(stepped, inputs), gradients(expected, inputs), strict=True):
        assert relative_error(actual, wanted) < FP64


@torch.no_grad()
def test_kernel_dropout_draws_one_mask_for_the_whole_sequence():
    layer, x = make("longconv", 50, kernel_dropout=0.5), sequence(2, 90)
    torch.manual_seed(1)
    stepped = generate(layer, x, 20)
    torch.manual_seed(1)
    assert relative_error(stepped, layer(x)) < FP64


@every_kind
def test_a_layer_that_is_not_causal_refuses(kind):
    layer, x = make(kind, bidirectional=True), sequence(2, 3)
    with pytest.raises(RuntimeError, match="not causal"):
        layer.prefill(x)
    with pytest.raises(RuntimeError, match="not causal"):
        layer.step(x[:, 0], make(kind).prefill(x)[1])


@every_kind
@pytest.mark.parametrize("rate", [1, 0.5])
def test_prefill_goes_on_from_a_cache(kind, rate):
    layer, x = make(kind, 70), sequence(2, 300).requires_grad_()
    outputs, cache = [], None
    for piece in x.split([9, 0, 1, 5, 100, 7, 8, 8, 8, 4, 150], 1):
        y, cache = layer.prefill(piece, cache=cache, rate=1 if outputs else rate)
        outputs.append(y)
    pieced, whole, inputs = torch.cat(outputs, 1), layer(x, rate=rate), [x, *layer.parameters()]
    assert relative_error(pieced, whole) < FP64
    for actual, wanted in zip(gradients(pieced, inputs), gradients(whole, inputs), strict=True):
        assert relative_error(actual, wanted) < FP64
    with pytest.raises(ValueError, match=f"cache was started at rate={rate}, got rate=2"):
        layer.prefill(x, cache=cache, rate=2)


@every_kind
@torch.no_grad()
def test_rows_go_on_by_different_lengths(kind):
    layer, lengths = make(kind, 40), [0, 3, 50]
    stem, turn, rest = sequence(3, 45), sequence(3, 50), sequence(3, 40)
    _, cache = steps(layer, stem[:, 5:], layer.prefill(stem[:, :5])[1])
    y, cache = layer.prefill(turn, lengths, cache)
    stepped, _ = steps(layer, rest, cache)
    for row, length in enumerate(lengths):
        alone = formula(layer, torch.cat([stem[row], turn[row, :length], rest[row]])[None])[0]
        assert relative_error(torch.cat([y[row, :length], stepped[row]]), alone[45:]) < FP64
        assert not y[row, length:].any()


def test_a_wrong_cache_or_input_is_refused():
    layers, x = [make(kind) for kind in KINDS for _ in range(2)], sequence(2, 3)
    for owner in layers:
        _, cache = owner.prefill(x)
        for layer in set(layers) - {owner}:
            with pytest.raises(ValueError, match="Each layer needs its own"):
                layer.step(x[:, 0], cache)
            with pytest.raises(ValueError, match="Each layer needs its own"):
                layer.prefill(x, cache=cache)
    with pytest.raises(TypeError, match="cache must come from prefill"):
        owner.step(x[:, 0], None)
    for x_t in (x[:1, 0], x[:, :1]):
        with pytest.raises(ValueError, match=r"x_t must have shape \[2, 6\]"):
            owner.step(x_t, cache)
    with pytest.raises(ValueError, match=r"x must have shape \[2, L, 6\]"):
        owner.prefill(x[:1], cache=cache)
    with pytest.raises(IndexError):
        cache.select([2])


def train(layer, part, **options):
    with torch.enable_grad():
        layer(sequence(2, 9)).square().sum().backward()
    torch.optim.Adam(part.parameters(), **options).step()


CHANGES = {
    "an optimiser": lambda layer: train(layer, layer),
    "a fused optimiser": lambda layer: train(layer, layer.qkv, fused=True),
    "through data": lambda layer: [p.data.mul_(0.99) for p in layer.parameters()],
    "a kernel through data": lambda layer: layer.key_conv.kernel.weight.data.mul_(0.99),
    "the projection through data": lambda layer: layer.qkv.weight.data.mul_(0.99),
    "one tap": lambda layer: layer.key_conv.kernel.weight[3, 17].add_(1e-9),
    "a shifted kernel": lambda layer: (w := layer.conv.kernel.weight).copy_(w.roll(1, 1)),
    "the projection": lambda layer: layer.qkv.weight.neg_(),
    "pruning": lambda layer: prune.l1_unstructured(layer.conv.kernel, "weight", 0.5),
    "another checkpoint": lambda layer: layer.load_state_dict(make("h3").state_dict()),
    "another squash": lambda layer: layer.key_conv.kernel.squash.fill_(0.01),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_cache_is_refused_after_a_change_of_weights(change):
    layer, x = make("h3"), sequence(2, 3)
    _, cache = layer.step(x[:, 0], layer.prefill(x)[1])
    CHANGES[change](layer)
    with pytest.raises(ValueError, match="weights have changed"):
        layer.step(x[:, 0], cache)


@every_kind
@torch.no_grad()
def test_the_same_weights_take_a_cache_after_one_pass_over_them(kind, tmp_path):
    layer, loaded, x = make(kind), make(kind), sequence(2, 9)
    torch.save(layer.prefill(x[:, :5])[1], tmp_path / "cache.pt")
    for each in (loaded, layer):
        each.load_state_dict(layer.state_dict())
    for taker in (layer, loaded, copy.deepcopy(layer)):
        _, cache = taker.step(x[:, 5], torch.load(tmp_path / "cache.pt"))
        with torch.profiler.profile(record_shapes=True) as profile:
            y, _ = steps(taker, x[:, 6:], cache)
        assert relative_error(y, formula(layer, x)[:, 6:]) < FP64
        shapes = [shape for event in profile.events() for shape in event.input_shapes]
        assert [2, WIDTH] in shapes and list(layer.conv.kernel.weight.shape) not in shapes
