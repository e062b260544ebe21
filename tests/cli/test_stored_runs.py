"""`train --save`, `train --resume` and `sample`."""

import errno
import itertools
import os
import signal

import pytest
import torch

from lswm_kernels.cli import files, main, run_file, train
from lswm_kernels.cli.training import Run
from lswm_kernels.models import MIXERS

TINY = ["--width", "8", "--layers", "2", "--context", "8", "--batch-size", "4", "--device", "cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_report", lambda *_: None)
    (tmp_path / "text").write_text("the quick brown fox\n" * 20)
    return tmp_path


def trained(path, steps, *options):
    return main(["train", "--text", "text", *TINY, "--steps", str(steps), "--save", path, *options])


def assert_same_run(first, second):
    stored = [torch.load(path, weights_only=True) for path in (first, second)]
    assert stored[0]["moments"]
    for key in ("step", "model", "average", "moments"):
        torch.testing.assert_close(stored[0][key], stored[1][key], rtol=0, atol=0)


def only_error(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("model", MIXERS)
def test_a_resumed_run_equals_an_unbroken_one(model):
    options = ["--model", model, "--seed", "-3", "--lr", "0.02"]
    assert trained("whole", 9, *options) == trained("parts", 4, *options) == 0
    assert main(["train", "--resume", "parts", "--save", "parts", "--steps", "9", *TINY[-2:]]) == 0
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "method", "saved"), [(Run, "_backpropagate", 3), (torch.optim.AdamW, "step", 4)]
)
def test_a_signal_saves_a_whole_step(number, owner, method, saved, monkeypatch):
    assert trained("whole", 7) == 0
    original, calls = getattr(owner, method), itertools.count(1)

    def signalled(self):
        result = original(self)
        if next(calls) == 4:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, method, signalled)
    assert trained("parts", 7) == 130
    assert torch.load("parts", weights_only=True)["step"] == saved
    assert main(["train", "--resume", "parts", "--save", "parts", *TINY[-2:]]) == 0
    assert_same_run("whole", "parts")


def test_it_saves_at_intervals(monkeypatch):
    steps = []
    monkeypatch.setattr(run_file.Destination, "save", lambda _, run: steps.append(run.step))
    assert trained("run", 3, "--save-every", "1e-9") == 0
    assert steps == [1, 2, 3, 3]


def test_a_failed_save_and_a_diverged_run_leave_the_last_good_file(folder, monkeypatch, capsys):
    assert trained("run", 2) == 0
    good = (folder / "run").read_bytes()
    assert trained("run", 30, "--lr", "1e30", "--save-every", "1e-9", "--force") == 1
    assert capsys.readouterr().err.endswith("lower --lr\n")

    def full_disk(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    assert trained("run", 3, "--force") == 1
    assert capsys.readouterr().err.endswith("cannot save to run: No space left on device\n")
    assert (folder / "run").read_bytes() == good
    assert sorted(path.name for path in folder.iterdir()) == ["run", "text"]


@pytest.mark.parametrize("path", ["notes", "longer", "link"])
@pytest.mark.parametrize("options", [[], ["--resume", "other"]], ids=["new", "resumed"])
def test_only_force_replaces_another_file(path, options, folder, capsys):
    trained("longer", 5), trained("other", 1)
    (folder / "notes").write_text("someone's notes")
    (folder / "link").symlink_to("notes")
    before, _ = (folder / path).read_bytes(), capsys.readouterr()
    assert trained(path, 2, *options) == 1
    assert f"{path} exists; add --resume {path}" in only_error(capsys)  # before any progress bar
    assert (folder / path).read_bytes() == before
    assert trained(path, 2, *options, "--force") == 0 and run_file.RunFile(folder / path).step == 2


def test_an_empty_file_as_from_mktemp_needs_no_force(folder):
    (folder / "run").touch()
    assert trained("run", 2) == 0 and run_file.RunFile(folder / "run").step == 2


def test_a_file_that_appears_during_the_run_is_kept(folder, monkeypatch, capsys):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: (folder / "run").write_text("theirs"))
    assert trained("run", 2) == 1
    assert "run exists" in capsys.readouterr().err and (folder / "run").read_text() == "theirs"


@pytest.mark.parametrize("options", [["--force"], ["--resume", "run"]], ids=str)
def test_a_read_only_file_is_never_replaced(options, folder, capsys):
    trained("run", 2)
    (folder / "run").chmod(0o444), capsys.readouterr()
    assert trained("run", 3, *options) == 1
    assert only_error(capsys).endswith("cannot save to run: it is read-only")
    assert run_file.RunFile(folder / "run").step == 2


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_save_keeps_links_and_permissions(mode, folder):
    link, run = folder / "link", folder / ("n" * 255)
    link.symlink_to(run.name)
    assert trained("link", 2) == 0
    assert run.stat().st_mode == (folder / "text").stat().st_mode  # that of any new file
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    run.chmod(mode), os.chown(run, *owner)
    assert trained("link", 3, "--resume", run.name) == 0
    assert link.is_symlink() and run_file.RunFile(run).step == 3
    assert (run.stat().st_mode & 0o777, run.stat().st_uid, run.stat().st_gid) == (mode, *owner)


def test_a_save_removes_the_draft_that_a_killed_process_left(folder):
    trained("run", 2)
    unfinished = [files.replacing(folder / name) for name in ("another", "run")]
    theirs, _ = (draft.__enter__() for draft in unfinished)
    assert trained("run", 3, "--resume", "run") == 0
    assert [str(path) for path in folder.glob(".*")] == [theirs.name]


def test_a_run_on_several_texts_resumes(folder, capsys):
    (folder / "more").write_text("jumps over the lazy dog\n" * 20)
    assert trained("whole", 5, "--text", "more") == trained("parts", 2, "--text", "more") == 0
    assert main(["train", "--resume", "parts", "--save", "parts", "--steps", "5", *TINY[-2:]]) == 0
    assert_same_run("whole", "parts")
    assert trained("parts", 6, "--resume", "parts") == 1
    assert "text is not the text that parts was trained on" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["sample"], ["train", "--resume"]], ids=lambda c: c[0])
def test_a_damaged_or_foreign_file_is_one_line(command, folder, capsys):
    trained("run", 2)
    good, stored = (folder / "run").read_bytes(), torch.load("run", weights_only=True)
    flipped = bytearray(good)
    flipped[good.index(stored["average"]["embedding.weight"].numpy().tobytes())] ^= 1
    for name, content in {"empty": b"", "cut": good[:-100], "flipped": flipped}.items():
        (folder / name).write_bytes(content)
    torch.save(torch.ones(3), "tensor")
    torch.save(stored["model"], "weights")
    torch.save(torch.nn.Linear(1, 1), "pickled")
    torch.save(stored | {"average": {}}, "incomplete")
    torch.save(stored | {"version": 99}, "later")
    capsys.readouterr()
    for name in ("empty", "cut", "flipped", "text", "tensor", "weights", "pickled", "incomplete"):
        assert main([*command, name]) == 1
        assert f"{name} is damaged, or was not written by" in only_error(capsys)
    assert main([*command, "later"]) == 1
    assert "upgrade lswm-kernels" in only_error(capsys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--width", "16"], "trained with --width 8, not 16"),
        (["--steps", "2"], "at step 3, past --steps 2"),
        (["--text", "other"], "other is not the text that run was trained on"),
    ],
)
def test_resuming_as_another_run_is_refused(options, message, folder, capsys):
    trained("run", 3)
    (folder / "other").write_text("another text\n" * 20)
    capsys.readouterr()
    assert main(["train", "--resume", "run", *options]) == 1
    assert message in only_error(capsys)


@pytest.mark.parametrize("model", MIXERS)
def test_sample_continues_the_prompt(model, capsys):
    trained("run", 100, "--model", model, "--width", "32", "--layers", "1")

    def sample(*options):
        capsys.readouterr()
        assert main(["sample", "run", *options]) == 0
        return capsys.readouterr().out

    assert sample("--prompt", "the", "--length", "5", "--temperature", "0") == "the quic\n"
    hot = ("--temperature", "3", "--length", "30")
    assert sample(*hot) == sample(*hot) != sample(*hot, "--seed", "1")
