import math
import os
import subprocess
import sys

import pytest
import torch

from lswm_kernels.cli import main
from lswm_kernels.cli.models import ByteModel
from lswm_kernels.cli.text import Text
from lswm_kernels.models import MIXERS

SMALL = ["--width", "32", "--context", "24", "--batch-size", "16", "--device", "cpu"]


def bits_per_byte(output):
    label, value = output.splitlines()[-1].split(": ")
    assert label == "validation bits per byte"
    return float(value)


@pytest.mark.parametrize("model", [*MIXERS, "lswm,h3"])
def test_train_learns_more_than_letter_frequencies(model, capsys):
    assert main(["train", "--model", model, "--steps", "150", *SMALL]) == 0
    output = capsys.readouterr().out
    assert "backend: cpu on cpu" in output
    assert all(part in output for part in ("tokens per second", "speed-up", "sample"))
    chances = Text(None, 24).validation.bincount() / len(Text(None, 24).validation)
    assert bits_per_byte(output) < torch.special.entr(chances).sum() / math.log(2) - 0.5


def test_train_takes_any_bytes(tmp_path, capsys):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * 2)
    assert main(["train", "--text", str(tmp_path / "bytes"), "--steps", "60", *SMALL]) == 0
    assert bits_per_byte(capsys.readouterr().out) < 4


@pytest.mark.parametrize("texts", ["--text a --text b", "--text a b"])
def test_every_text_is_used(texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("a" * 3000), (tmp_path / "b").write_text("b" * 200)
    assert main(["train", *texts.split(), "--steps", "1", *SMALL]) == 0
    assert "text: a + b, 3,200 bytes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("contents", "training", "validation"),
    [
        ([b"a" * 90 + b"A" * 10, b"", b"b" * 9 + b"B"], b"a" * 90 + b"b" * 9, b"A" * 10 + b"B"),
        ([b"abcde"] * 4, b"abcdeabcd" * 2, b"ee"),
    ],
    ids=["unequal", "tiny"],
)
def test_a_tenth_of_each_text_validates(contents, training, validation, tmp_path):
    paths = [tmp_path / str(index) for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    text = Text(paths, 1)
    assert (bytes(text.training), bytes(text.validation)) == (training, validation)


def test_an_overridden_setting_is_announced(capsys):
    assert main(["train", "--steps", "9", *SMALL, "--steps", "1", "--width", "32"]) == 0
    errors = capsys.readouterr().err
    assert "--steps 1 overrides --steps 9" in errors and "1/1" in errors and "--width" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing"], "No such file"),
        (["--text", "."], "Is a directory"),
        (["--text", "empty"], "too short: it has 0 bytes"),
        (["--text", "short"], "too short: it has 5 bytes"),
        (["--model", "lswm,gru"], "each name must be one of"),
        (["--model", "lswm,h3", "--layers", "1"], "names 2 layers"),
        (["--backend", "fast"], "backend must be one of"),
        (["--backend", "triton"], "cannot use backend"),
        (["--seed", str(2**64)], "must fit in 64 bits"),
        (["--steps", str(10**30)], "below 2^31"),
        (["--width", "1000000"], "lower --width"),
        (["--layers", "1000000000"], "lower --width or --layers"),
        (["--save", "missing/run.pt"], "cannot save to missing/run.pt: No such file"),
        (["--save", "."], "not a regular file"),
        (["--text", "short", "long", "--save", "long", "--force"], "would overwrite the text"),
        (["--save", os.devnull, "--force"], "not a regular file"),
        (["--save", "loop"], "cannot save to loop: Too many levels"),
        (["--save", "a", "--save", "b"], "--save takes one value, got 'a' and 'b'"),
        (["--resume", "a", "--resume", "b"], "--resume takes one value"),
    ],
)
def test_train_refuses_in_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch(), (tmp_path / "short").write_text("short")
    (tmp_path / "long").write_text("long" * 100)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["train", "--context", "24", "--device", "cpu", *arguments]))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("steps", ["1", "30"])
@pytest.mark.parametrize("lr", ["1e30", "1e300"])
def test_divergence_is_named(lr, steps, capsys):
    assert main(["train", "--lr", lr, "--steps", steps, *SMALL]) == 1
    assert capsys.readouterr().err.endswith("lower --lr\n")


def test_a_file_name_need_not_be_utf8(tmp_path, capsys):
    path, stored = tmp_path / os.fsdecode(b"caf\xe9"), str(tmp_path / "run.pt")
    path.write_bytes(bytes(range(256)))
    assert main(["train", "--text", str(path), "--steps", "1", "--save", stored, *SMALL]) == 0
    assert main(["train", "--resume", stored, "--steps", "2"]) == 0
    assert capsys.readouterr().out.count(r"caf\udce9") == 2


def test_stdout_may_be_closed(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["train", "--steps", "1", *SMALL]) == 0


def test_a_broken_pipe_is_one_line(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:  # closing it flushes again, as Python does at exit
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["train", "--steps", "1", *SMALL]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Broken pipe" in line


def test_samples_are_drawn_from_the_softmax():
    network, prompt = ByteModel("lswm", 8, 1, 8).eval(), torch.tensor([[7]])
    drawn = network.decoder(20_000).sample(prompt.expand(20_000, 1), 1, temperature=0.3).flatten()
    chances = (network(prompt)[0, 0] / 0.3).softmax(0)
    assert (drawn.bincount(minlength=256) / len(drawn) - chances).norm() < 0.1 * chances.norm()


@pytest.mark.parametrize("model", MIXERS)
def test_sampling_follows_the_model(model):
    network, prompt = ByteModel(model, 16, 2, 8).double().eval(), torch.randint(256, (2, 5))
    sample = network.decoder(2).sample(prompt, 12, temperature=0)
    assert torch.equal(network(torch.cat([prompt, sample], 1))[:, 4:-1].argmax(-1), sample)


def under_torchrun(*options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    train = ["--local-addr=127.0.0.1", "-m", "lswm_kernels", "train", *options, *SMALL]
    done = subprocess.run([*torchrun, *train], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("processes: 2") == 1
    return done.stdout


def test_train_under_torchrun():
    assert bits_per_byte(under_torchrun("--steps", "40")) < 5


@pytest.mark.exhaustive
def test_a_split_context_trains_as_one_process_does(capsys):
    options = ["--model", "lswm,longconv,h3", "--steps", "20"]
    assert main(["train", *options, *SMALL]) == 0
    alone = bits_per_byte(capsys.readouterr().out)
    assert (
        alone < 7 and abs(bits_per_byte(under_torchrun(*options, "--split-context")) - alone) < 2e-3
    )
