"""The runner, the training loop, the tasks, and a few seconds of each recurrent experiment."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import softsign

pytest.importorskip("matplotlib")

from benchmarks import records
from benchmarks.experiments import NAMES, multi_hop, needle, plain_needle, same_learning
from benchmarks.experiments.__main__ import main
from benchmarks.experiments.lswm1 import LSWM1Encoder
from benchmarks.experiments.rivals import chrono_init
from benchmarks.experiments.summary import mean_and_interval, with_interval
from benchmarks.experiments.training import (
    Recipe,
    Step,
    data_generator,
    evaluate,
    in_batches,
    parameter_count,
    shuffled_epochs,
    train,
)
from lswm_kernels import LSWMEncoder


@pytest.fixture
def smoke(tmp_path):
    def run(name, *options):
        main([name, "--smoke", "--device", "cpu", "--output", str(tmp_path), *options])
        return records.load(tmp_path / f"{name}.json")["runs"]

    return run


def without_times(run):
    return {key: value for key, value in run.items() if not key.endswith("seconds")}


@pytest.mark.parametrize("name", ["multi-hop", "needle", "width"])
def test_smoke_run(name, smoke, tmp_path, capsys):
    runs = smoke(name)
    assert all(len(seeds) == 1 for seeds in runs.values())
    assert "NaN" not in (tmp_path / f"{name}.json").read_text()
    assert "| LSTM" in capsys.readouterr().out
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


def test_fused_and_reference_paths_learn_alike(smoke):
    runs = smoke("same-learning")
    for name in same_learning.MODELS:
        (fused,), (reference,) = runs[f"{name}, fused"], runs[f"{name}, reference"]
        assert fused["bits"][-1] < fused["bits"][0] - 1
        assert same_learning.loss_gaps(fused, reference).max() < 1e-3


@pytest.mark.parametrize("name", NAMES[: NAMES.index("recall")])
def test_the_docs_show_the_stored_results(name):
    experiment = pytest.importorskip(f"benchmarks.experiments.{name.replace('-', '_')}")
    tables = experiment.tables(records.load(records.RESULTS / f"{name}.json")["runs"])
    assert tables in (records.RESULTS.parents[1] / "docs/experiments.md").read_text("utf-8")


def test_a_resumed_experiment_equals_an_unbroken_one(smoke):
    only = ("--only", "LSWM, default, width 32")
    whole = smoke("width", *only, "--seeds", "2")[only[1]]
    (first,) = smoke("width", *only)[only[1]]
    resumed = smoke("width", *only, "--seeds", "2", "--resume")[only[1]]
    assert resumed[0] == first
    assert [without_times(run) for run in resumed] == [without_times(run) for run in whole]
    assert whole[0]["test"] != whole[1]["test"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "RNN"], "no variant 'RNN'"),
        (["--report"], "without --report first"),
        (["--text", "absent.txt"], "absent.txt'. --text takes any file"),
        (["--scale", "0"], "must be positive"),
    ],
)
def test_mistakes_are_named(options, message, smoke, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        smoke("width", *options)
    assert message in capsys.readouterr().err


def test_redoing_one_variant_keeps_the_others_and_where_they_ran(smoke, tmp_path, monkeypatch):
    kept, redone = "LSTM, width 32", "LSWM, default, width 32"
    before, here = smoke("width", "--only", kept, redone), records.environment(torch.device("cpu"))
    monkeypatch.setattr(records, "environment", lambda device: here | {"hardware": "another"})
    assert smoke("width", "--only", redone)[kept] == before[kept]
    assert records.load(tmp_path / "width.json")["other_environments"] == {kept: here}
    with pytest.raises(SystemExit):
        smoke("width", "--only", kept, "--resume", "--seeds", "2")


def test_resuming_under_other_settings_is_refused(smoke, capsys):
    smoke("width", "--only", "LSWM, default, width 32")
    with pytest.raises(SystemExit):
        smoke("width", "--resume", "--scale", "2")
    assert "its scale is 1.0, not 2.0" in capsys.readouterr().err


def test_the_loop_spends_its_budget_and_learns():
    model, tokens = nn.Embedding(4, 4), torch.arange(4).repeat(6, 1)
    batches = shuffled_epochs(tokens, tokens.flip(1), 3)
    assert len(train(model, batches, Recipe(30, 0.1, "token"))) == 3
    seen = []
    assert train(model, batches, Recipe(60, 1e-9, embedding_lr=0.3), seen.append) == seen
    assert (len(seen), seen[-1].tokens, seen[-1].accuracy) == (60, 720, 1)


def test_a_step_whose_gradient_overflows_is_skipped():
    model = nn.Linear(2, 2)
    before = model.weight.clone()
    train(model, [(torch.full((1, 2), math.inf), torch.tensor([0]))], Recipe(1, 0.1))
    assert torch.equal(model.weight, before)


def test_evaluation_weighs_uneven_batches():
    model = nn.Embedding.from_pretrained(torch.eye(2))
    score = evaluate(model, in_batches(torch.tensor([0, 1, 0, 1]), torch.tensor([0, 1, 0, 0]), 3))
    assert score == pytest.approx((math.log(1 + math.e) - 0.75, 0.75))


def test_held_out_data_is_fixed_and_apart_from_training_data():
    seeds = []
    for seed, split in itertools.product((0, 1), ("training", "validation", "test")):
        torch.manual_seed(seed)
        seeds.append(data_generator(split).initial_seed())
    assert seeds[1:3] == seeds[4:6] and len(set(seeds)) == 4


def test_intervals():
    values = torch.randn(400, dtype=torch.float64)
    mean, low, high = mean_and_interval(values.tolist())
    assert (mean - low, high - mean) == pytest.approx([1.96 * values.std().item() / 20] * 2, 0.06)
    assert with_interval([0.2, 0.3, 0.7]) == "40.0% (20.0–70.0)"
    assert with_interval([1.0, 1.0]) == "100.0%"


def test_a_haystack_holds_its_answer_once_and_in_its_place():
    places = torch.arange(200) % 50
    tokens, answers = needle.haystacks(places, 50, data_generator())
    rows, found = (tokens < 8).nonzero().T
    assert torch.equal(found, places) and torch.equal(tokens[rows, found], answers)
    assert tokens.unique().tolist() == list(range(16))


def test_the_plain_needle_runs_and_lies_in_the_first_quarter(smoke):
    assert all(run["steps"] == 3 for (run,) in smoke("plain-needle").values())
    tokens, _ = plain_needle.early_needles(200, 40, data_generator())
    assert (tokens < 8).nonzero()[:, 1].unique().tolist() == list(range(10))


def test_the_curriculum_advances_only_on_success():
    curriculum = needle.Curriculum()
    for _ in range(100):
        curriculum.observe(Step(0, 0.96, 0, 0, 0))
    assert {tokens.shape for tokens, _ in itertools.islice(curriculum, 20)} == {(32, 8)}
    for _ in range(200):
        curriculum.observe(Step(0, 1, 0, 0, 0))
    assert next(iter(curriculum))[0].shape == (8, 16_384)


def test_the_needle_recipe_learns_within_seconds(smoke):
    (run,) = smoke("needle", "--scale", "60", "--only", "LSWM, long_memory")["LSWM, long_memory"]
    assert "512" in run["tokens_to_reach"] and run["accuracy"]["128"] >= 0.8


@pytest.mark.parametrize("pairs", [2, 7, 1000])
def test_chains_can_be_answered_from_their_tokens(pairs):
    tokens, answers = multi_hop.chains(torch.tensor([16, 17]).repeat(150), pairs, data_generator())
    assert tokens.shape == (300, 2 * pairs + 3)
    middle = 2 * (pairs // 2)
    links = torch.cat([tokens[:, :middle], tokens[:, middle + 1 : -2]], 1)
    assert links[:, ::2].unique().tolist() == [0, 1, 2] and (links[:, 1::2] == 15).all()
    assert torch.equal(answers[::2], tokens[::2, middle])
    assert torch.equal(answers[1::2], (tokens[1::2, -2] + 5) % 15)
    assert answers[::2].unique().tolist() == answers[1::2].unique().tolist() == list(range(15))
    assert (tokens[:, middle] == tokens[:, -2]).float().mean() < 0.15


@pytest.mark.parametrize("name", multi_hop.MODELS)
def test_each_model_is_as_near_as_it_can_be_to_the_articles_size(name):
    kind, width, _ = multi_hop.MODELS[name]
    misses = [abs(parameter_count(kind(18, width + step)) - 101_632) for step in (-1, 0, 1)]
    assert misses[1] == min(misses) < 0.01 * 101_632


def test_lswm1_has_four_matrices_and_one_scale():
    assert parameter_count(LSWM1Encoder(18, 156, True)) == 4 * 156 * 157 + 20 * 156 + 1 == 101_089
    assert parameter_count(LSWMEncoder(18, 128)) == 101_632


def test_lswm1_follows_its_formulas():
    plain, with_lwm = LSWM1Encoder(18, 8, False).double(), LSWM1Encoder(18, 8, True).double()
    with_lwm.load_state_dict(plain.state_dict())
    tokens, h, c, every_h = torch.randint(18, (1, 5)), 0, 0, []
    for x in plain.embedding(tokens[0]):
        f, i, o = softsign(plain.gates(x + h)).chunk(3)
        c = (f + 1) / 2 * c + 2 * softsign(plain.second_input_layer(i)) * (x + h)
        h = o * softsign(c)
        every_h.append(h)
    matrix = torch.stack(every_h)
    torch.testing.assert_close(plain(tokens)[0], plain.norm(h))
    mixed = matrix @ matrix.T @ matrix / 8**0.5
    torch.testing.assert_close(with_lwm(tokens)[0], plain.norm(mixed[-1]))


def test_chrono_init_keeps_what_the_input_gate_does_not_replace():
    lstm = nn.LSTM(1, 200)
    chrono_init(lstm, 1000)
    x, c = torch.zeros(1, 1), torch.ones(1, 200)
    kept = lstm(x, (torch.zeros_like(c), c))[1][1][0]
    memory = 1 / (1 - kept)
    assert memory.min() >= 2 and 900 < memory.max() <= 1001
    torch.testing.assert_close(lstm.bias_ih_l0[:200].sigmoid(), 1 - kept)
