"""What `store_release.py` stored, from 0.3 on, opens whole and gives the results that it gave."""

from pathlib import Path

import pytest
import torch

import lswm_kernels
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.cli import main
from lswm_kernels.cli.run_file import RunFile
from tests.store_release import build, output, steps

FOLDERS = sorted((Path(__file__).parent / "data").glob("release_*"))
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.fixture
def stored(folder):
    return torch.load(folder / "results.pt")


def assert_same(actual, expected):
    assert relative_error(output(actual), expected) < 1e-5


def test_this_release_has_stored_its_files(folder):
    assert folder.with_name("release_{}_{}".format(*lswm_kernels.__version__.split("."))).exists()


@pytest.mark.parametrize("stored_as", [lambda entries: entries, dict], ids=["metadata", "plain"])
@torch.no_grad()
def test_weights_states_caches_and_decoders(stored, stored_as):
    for case in stored["modules"]:
        module, x = build(case["name"], case["arguments"]), case["x"]
        module.load_state_dict(stored_as(case["state_dict"]))
        assert_same(module(x, **case["masks"]), case["y"])
        if "decoder" in case:
            decoder = module.decoder(2)
            decoder.load_state_dict(stored_as(case["decoder"]))
            assert_same(steps(decoder, x), case["again"])
        if case["name"] == "LSWM" and "carried" in case:
            assert_same(module(x, case["carried"]), case["again"])
        elif "carried" in case:
            assert_same(module.prefill(x, cache=case["carried"]), case["again"])
    stream, u, y = stored["stream"]
    assert_same(stream.prefill(u), y)


def test_pickled_modules(folder, stored):
    modules = torch.load(folder / "pickled.pt", weights_only=False)
    for module, case in zip(modules, stored["modules"], strict=True):
        assert_same(module(case["x"], **case["masks"]), case["y"])


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch reads no newer release's programs")
def test_exported_programs(folder, stored):
    forward, step = (torch.export.load(folder / f"{n}.pt2").module() for n in ("forward", "step"))
    case = stored["modules"][-1]
    assert_same(forward(case["x"], **case["masks"]), case["y"])
    assert_same(steps(step, case["x"]), case["again"])


def test_a_run(folder, stored, tmp_path):
    tokens, text, later = stored["modules"][-1]["x"], tmp_path / "text", tmp_path / "later.pt"
    assert_same(RunFile(folder / "run.pt").trained_model()(tokens), stored["logits"])
    text.write_text(stored["text"])
    files = ["--resume", folder / "run.pt", "--text", text, "--save", later]
    assert main(["train", *map(str, files), "--steps", "23", "--device", "cpu"]) == 0
    assert_same(RunFile(later).trained_model()(tokens), stored["logits_at_step_23"])
    assert relative_error(stored["logits"], stored["logits_at_step_23"]) > 1e-3


def test_a_model_for_transformers(folder, stored):
    pytest.importorskip("transformers")
    from lswm_kernels.hf import LSWMForCausalLM

    model, case = LSWMForCausalLM.from_pretrained(folder / "transformers"), stored["modules"][-1]
    assert_same(model(case["x"].repeat(1, 2)).logits[:, case["x"].shape[1] :], case["again"])
