"""The long-convolution experiments: their tasks, their data, and a few steps of each."""

import numpy as np
import pytest
import torch

pytest.importorskip("matplotlib")

from benchmarks import records
from benchmarks.experiments import fashion_mnist, listops_data, pixels, recall
from benchmarks.experiments.__main__ import main


def test_associative_recall_asks_for_what_was_listed():
    for tokens, targets in zip(*recall.associative_recall(50, torch.Generator()), strict=True):
        tokens, table, expected = tokens.tolist(), {}, []
        for key, value in zip(tokens[:40:2], tokens[1:40:2], strict=True):
            expected += [table.get(key, -100), -100]
            assert table.setdefault(key, value) == value
        assert tokens[40] == recall.MARKER
        assert targets.tolist() == [*expected, -100, table[tokens[41]]]


def test_the_induction_head_asks_for_what_followed_the_marker():
    for tokens, targets in zip(*recall.induction_head(200, torch.Generator()), strict=True):
        first, last = (tokens == recall.MARKER).nonzero()[:, 0].tolist()
        assert last == 30
        assert targets.tolist() == [-100] * 30 + [tokens[first + 1]]
        assert targets[-1] < recall.SYMBOLS


def test_images_load_in_reading_order(images):
    sequences, labels = fashion_mnist.load("train")
    torch.testing.assert_close(sequences[..., 0] * 90 + 72.9, images.float(), atol=1e-4, rtol=0)
    assert labels.tolist() == list(range(8))


def test_a_missing_data_set_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    with pytest.raises(SystemExit, match="1"):
        main(["pixels", "--smoke", "--output", str(tmp_path)])
    assert "apt install dataset-fashion-mnist" in capsys.readouterr().err


def smoke_run(name, output):
    main([name, "--smoke", "--output", str(output)])
    assert (output / f"{name}.png").stat().st_size > 0
    return {key: seeds[0] for key, seeds in records.load(output / f"{name}.json")["runs"].items()}


def test_recall_runs(tmp_path, capsys):
    runs, table = smoke_run("recall", tmp_path), capsys.readouterr().out
    assert len(runs) == 3
    for variant, run in runs.items():
        assert variant in table
        assert list(run["validation"]) == ["1", "2"]


def test_pixels_runs(images, tmp_path):
    runs = smoke_run("pixels", tmp_path)
    assert list(runs) == list(pixels.KERNELS)
    assert [run["zero_taps"] > 0.1 for run in runs.values()] == [False, True, True, True]


def test_a_listops_label_is_its_expressions_value():
    operators = {10: min, 11: max, 12: lambda x: int(np.median(x)), 13: lambda x: sum(x) % 10}
    for row, label in zip(*listops_data.generate(20, "test"), strict=True):
        tokens, stack = row[row != listops_data.PADDING].tolist(), [[]]
        for token in tokens:
            if token in operators:
                stack.append([token])
            elif token == listops_data.CLOSE:
                operator, *values = stack.pop()
                assert 2 <= len(values) <= 10 and len(stack) < 10
                stack[-1].append(operators[operator](values))
            else:
                stack[-1].append(token)
        assert stack == [[label]] and 500 <= len(tokens) <= 2000


def test_listops_runs(tmp_path):
    runs = smoke_run("listops", tmp_path)
    assert runs["plain"]["zero_taps"] < 0.01 < runs["Squash"]["zero_taps"]
