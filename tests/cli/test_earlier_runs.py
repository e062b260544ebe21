"""Runs that release 0.2 saved sample and resume as they did. Never remake the files."""

from pathlib import Path

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.cli import main
from lswm_kernels.cli.run_file import RunFile

STORED = Path(__file__).parents[1] / "data" / "train_0_2"
RESULTS = torch.load(STORED / "results.pt")


@pytest.mark.parametrize("model", RESULTS)
def test_sampling(model, capsys):
    path, case = STORED / f"{model}.pt", RESULTS[model]
    assert relative_error(RunFile(path).trained_model()(case["tokens"]), case["logits"]) < 1e-5
    options = ["--prompt", "the", "--length", "12", "--temperature", "0", "--device", "cpu"]
    assert main(["sample", str(path), *options]) == 0
    assert capsys.readouterr().out == case["sample"]


@pytest.mark.parametrize("model", RESULTS)
def test_resuming(model, tmp_path):
    case, text, later = RESULTS[model], tmp_path / "text", tmp_path / "later.pt"
    text.write_text(case["text"])
    files = ["--resume", STORED / f"{model}.pt", "--text", text, "--save", later]
    assert main(["train", *map(str, files), "--steps", "153", "--device", "cpu"]) == 0
    logits = RunFile(later).trained_model()(case["tokens"])
    assert relative_error(logits, case["logits_at_step_153"]) < 1e-5
    assert relative_error(logits, case["logits"]) > 1e-3
