import sys

import pytest
import torch

from lswm_kernels.cli import check, check_backend, main
from lswm_kernels.runtime import cpu
from tests.harness.gpu import emulate

CPU = torch.device("cpu")


def test_check_passes(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert all(line.endswith(" ok") or "not usable: " in line for line in lines)
    assert sum(line.endswith(" ok") for line in lines) >= 6


@pytest.mark.parametrize(
    ("misbehaviour", "verdict"),
    [
        ("echo float32 1.0e+00 / 1.0e+00 WRONG", "WRONG"),
        ("echo illegal access >&2; kill -SEGV $$", "status -11: illegal access"),
        ("exec sleep 600", "no answer within 2 seconds"),
    ],
    ids=["wrong", "crash", "hang"],
)
def test_one_backends_failure_spares_the_others(
    misbehaviour, verdict, tmp_path, monkeypatch, capsys
):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nif [ "$3" = 0 ]; then {misbehaviour}; else echo ok; fi\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert check.run(seconds=2) == 1
    output = capsys.readouterr().out.splitlines()
    assert verdict in output[2]
    assert any(line.startswith("fft_conv") and line.endswith(" ok") for line in output)


def test_a_small_error_is_wrong_and_an_exception_a_failure():
    operator = next(check_backend.operators())

    def flawed(backend, x, *rest):
        if x.dtype == torch.bfloat16:
            raise RuntimeError("no kernel image")
        return operator.run(backend, x if backend == "reference" else x * 1.001, *rest)

    fp32, bf16, _ = check_backend.verdicts(operator._replace(run=flawed), "cpu", CPU)
    assert fp32.endswith("WRONG")
    assert bf16.endswith("FAILED: RuntimeError: no kernel image")


@pytest.mark.emulated
def test_triton_is_right_with_tf32_on():
    torch.set_float32_matmul_precision("high")
    try:
        with emulate():
            tf32 = next(check_backend.verdicts(next(check_backend.operators()), "triton", CPU))
    finally:
        torch.set_float32_matmul_precision("highest")
    name, error, *_, verdict = tf32.split()
    assert (name, verdict) == ("tf32", "ok")
    assert float(error) > 1e-4  # far beyond fp32's limit, so TF32 was really used


def test_check_says_how_to_get_the_cpu_kernels(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "instruction_set", lambda: "never_built")
    for name in ("library", "unavailable"):
        monkeypatch.setattr(cpu, name, getattr(cpu, name).__wrapped__)
    assert main(["check"]) == 0
    assert "install a C++17 compiler" in capsys.readouterr().out
