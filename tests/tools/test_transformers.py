"""`lswm_kernels.hf` under transformers' own `generate`, loaders and `Trainer`."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from lswm_kernels import parameter_groups  # noqa: E402
from lswm_kernels._core.tensors import relative_error  # noqa: E402
from lswm_kernels.hf import LSWMConfig, LSWMForCausalLM  # noqa: E402
from lswm_kernels.models import MIXERS  # noqa: E402

TOLERANCE = 1e-10
PROMPTS = [[3, 5, 7, 2, 9, 4, 1, 8], [6, 1], [9]]


def build(**options):
    torch.manual_seed(0)
    return LSWMForCausalLM(LSWMConfig(13, 8, MIXERS, 6, pad_token_id=0, **options))


@pytest.fixture
def model():
    model = build().double().eval()
    for name, parameter in model.named_parameters():
        if "kernel" in name or "skip" in name:  # so that earlier tokens matter
            torch.nn.init.normal_(parameter, std=0.4)
        elif name.endswith("bias"):  # or one token would always win
            torch.nn.init.zeros_(parameter)
    return model


def left_padded():
    ids = torch.tensor([[0] * (8 - len(prompt)) + prompt for prompt in PROMPTS])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("use_cache", [False, True])
def test_masked_positions_are_skipped_wherever_they_lie(model, use_cache):
    ids, mask = torch.randint(13, (3, 12)), torch.rand(3, 12) < 0.6
    logits = model(ids, mask.long(), use_cache=use_cache).logits
    for row, live, found in zip(ids, mask, logits, strict=True):
        assert relative_error(found[live], model.model(row[None, live])[0]) < TOLERANCE


def test_position_ids_mark_packed_documents(model):
    collate = transformers.DataCollatorWithFlattening()
    packed = model(**collate([{"input_ids": prompt} for prompt in PROMPTS[:2]]))
    apart = [model(ids, labels=ids) for ids in (torch.tensor([prompt]) for prompt in PROMPTS[:2])]
    assert relative_error(packed.logits, torch.cat([each.logits for each in apart], 1)) < TOLERANCE
    assert relative_error(packed.loss, (7 * apart[0].loss + apart[1].loss) / 8) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True},
        {"do_sample": True, "num_beams": 2},
    ],
    ids=["greedy", "beams", "sampling", "sampled beams"],
)
def test_generate_gives_what_it_gives_without_a_cache(model, options):
    def generate(**inputs):
        torch.manual_seed(1)
        return model.generate(**inputs, **options, max_new_tokens=10)

    cached = generate(**left_padded())
    assert torch.equal(cached, generate(**left_padded(), use_cache=False))
    assert cached[:, 8:].unique().numel() > 2
    if not options.get("do_sample"):
        alone = [generate(input_ids=torch.tensor([prompt]))[:, -10:] for prompt in PROMPTS]
        assert torch.equal(cached[:, 8:], torch.cat(alone))


def test_generate_goes_on_from_its_cache_and_starts_from_embeddings(model):
    inputs = left_padded()
    whole = model.generate(**inputs, max_new_tokens=8)
    first = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    rest = model.generate(first.sequences, attention_mask=mask, cache=first.cache, max_new_tokens=5)
    assert torch.equal(rest, whole)
    embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert torch.equal(
        model.generate(inputs_embeds=embedded, **inputs, max_new_tokens=8), whole[:, 8:]
    )


def test_shards_load_through_the_auto_classes(model, tmp_path):
    model.model.blocks[0].mixer.cells[0].offset.mul_(
        2
    )  # a constant that a new layer would not have
    model.save_pretrained(tmp_path, max_shard_size=2000)
    assert len([*tmp_path.glob("*.safetensors")]) > 5
    assert transformers.AutoConfig.from_pretrained(tmp_path).mixers == list(MIXERS)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(info.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert relative_error(*(each(**left_padded()).logits for each in (loaded, model))) < TOLERANCE


def test_a_block_that_the_checkpoint_lacks_starts_as_a_new_one(model, tmp_path):
    model.save_pretrained(tmp_path)
    mixers = [*MIXERS, *MIXERS]
    deeper = LSWMForCausalLM.from_pretrained(tmp_path, mixers=mixers)
    new, stored = LSWMForCausalLM(LSWMConfig(13, 8, mixers, 6)).state_dict(), model.state_dict()
    for name, value in deeper.state_dict().items():
        if name in stored:
            assert torch.equal(value, stored[name]), name
        else:
            assert new[name].norm() / 5 <= value.norm() <= 5 * new[name].norm(), name


def test_the_vocabulary_can_grow(model):
    before = model(**left_padded()).logits
    model.resize_token_embeddings(16, mean_resizing=False)
    assert relative_error(model(**left_padded()).logits[..., :13], before) < TOLERANCE
    assert model.config.vocab_size == 16


def trainer(folder, steps, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=3, per_device_train_batch_size=2, learning_rate=0.01,
        lr_scheduler_type="constant", weight_decay=0.1, use_cpu=True, disable_tqdm=True, **options,
    )  # fmt: skip
    documents = [
        {"input_ids": [1 + (start + t) % 12 for t in range(5 + start)]} for start in range(8)
    ]
    collate = transformers.DataCollatorWithFlattening()
    return transformers.Trainer(build(), arguments, collate, documents)


def test_trainer_checkpoints_resumes_and_spares_the_kernels(tmp_path):
    whole = trainer(tmp_path / "whole", 6)
    whole.train()
    resumed = trainer(tmp_path / "resumed", 6, gradient_checkpointing=True)
    calls = []
    resumed.model.model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    resumed.train(str(tmp_path / "whole" / "checkpoint-3"))
    assert len(calls) == 2 * 3
    start = build()
    for ours, expected, first in zip(
        *(m.parameters() for m in (resumed.model, whole.model, start)), strict=True
    ):
        assert relative_error(ours - first, expected - first) < 1e-4
    decayed, spared = (set(group["params"]) for group in whole.optimizer.param_groups)
    assert set(parameter_groups(whole.model)[1]["params"]) <= spared
    assert whole.model.model.blocks[2].mixer.qkv.weight in decayed


def test_padding_may_lie_anywhere(model):
    tokens, mask = torch.tensor([[3, 0, 4, 5, 0]]), torch.tensor([[1, 0, 1, 1, 0]])
    alone = model(torch.tensor([[3, 4, 5]])).logits[:, [0, 0, 1, 2, 2]]
    for positions in (None, torch.arange(5)[None], mask.cumsum(1) - 1):
        for use_cache in (False, True):  # `generate` draws from the last column
            logits = model(tokens, mask, positions, use_cache=use_cache).logits
            assert relative_error(logits, alone) < TOLERANCE


def test_a_loss_reaches_every_weight_even_with_use_cache(model):
    tokens = torch.tensor([[3, 4, 5, 6]])
    model(tokens, labels=tokens, use_cache=True).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_arguments_that_would_be_ignored_are_refused(model):
    tokens = torch.tensor([[3, 4, 5, 6]])
    with pytest.raises(ValueError, match="position_ids for resets"):
        model(tokens, resets=tokens == 5)
    with pytest.raises(ValueError, match="attention_mask must have shape"):
        model(tokens, torch.ones(1, 9))


def test_generate_scores_its_tokens_as_one_forward_does(model):
    inputs = left_padded()
    made = model.generate(
        **inputs, max_new_tokens=5, return_dict_in_generate=True, output_logits=True
    )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    expected = model(made.sequences, mask).logits[:, 7:-1]
    assert relative_error(torch.stack(made.logits, 1), expected) < 1e-6  # it keeps them in fp32


def test_generate_needs_no_prompt_and_stops_rows_apart(model):
    whole = model.generate(**left_padded(), max_new_tokens=6)
    unprompted = model.generate(bos_token_id=9, max_new_tokens=6)
    assert torch.equal(unprompted[0, 1:], whole[2, 8:])
    end = whole[0, 9].item()
    stopped = model.generate(**left_padded(), max_new_tokens=6, eos_token_id=end)[:, 8:]
    ended = torch.nn.functional.pad(whole[:, 8:-1] == end, (1, 0)).cumsum(1) > 0
    assert torch.equal(stopped, whole[:, 8:].masked_fill(ended, 0)[:, : stopped.shape[1]])


def test_assisted_generation_is_refused(model):
    with pytest.raises(RuntimeError, match="Assisted decoding"):
        model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, assistant_model=model)
