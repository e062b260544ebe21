import sys

import pytest
import torch

from lswm_kernels.cli import check, check_backend, main
from lswm_kernels.cli.families import FAMILIES, WRONG, Recurrence
from lswm_kernels.runtime import cpu
from tests.harness.pretend import GPU, pretend_gpu

ON_GPU = {f"{x.operator}-{x.backend}-{x.name}": x for x in FAMILIES if x.kind == "cuda"}
# What shows that a family's case takes the kernels that its name says, on an H100.
SIGNS = {
    "lswm-cuda-layer": "lswm_inputs",
    "lswm-cuda-full-block": "cluster1x3",
    "lswm-cuda-cluster-of-2": "cluster2x",
    "lswm-cuda-cluster-of-4": "cluster4x",
    "lswm-cuda-eight-seats": "cluster4x6",
    "lswm-cuda-cluster-of-12": "cluster12x",
    "lswm-cuda-cluster-of-16": "cluster16x",
    "lswm-cuda-grid": "('TAKES_TURNS', False)",
    "lswm-cuda-grid-in-fp32": "grid",
    "lswm-cuda-turns": "('TAKES_TURNS', True)",
    "lswm-cuda-decoder": "('ROWS', 1)",
    "lswm-cuda-decoder-of-many": "('ROWS', 8)",
    "fft_conv-cuda-decoder": "('IN_PIECES', True)",
    "lswm-triton-split": "resident",
    "lswm-triton-streamed": "streamed",
    "fft_conv-cuda-three-pass": "conv_pipeline",
    "fft_conv-cuda-halves": "conv_halves",
    "fft_conv-cuda-direct": "conv_direct_backward",
    "fft_conv-cuda-direct-packed": "conv_direct_backward",
    "fft_conv-cuda-documents": "conv_packed_gather",
}
QUICK = ("lswm-cuda-cluster-of-12", "lswm-triton-alone", "fft_conv-cuda-documents")


def test_check_passes(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert all(line.endswith(" ok") or "not usable: " in line for line in lines)
    assert sum(line.endswith(" ok") for line in lines) >= 6


@pytest.mark.parametrize(
    ("misbehaviour", "verdict"),
    [
        (f"echo float32 1.0e+00 / 1.0e+00 WRONG; exit {WRONG}", "WRONG"),
        ("echo illegal access >&2; kill -SEGV $$", "status -11: illegal access"),
        ("exec sleep 600", "no answer within 2 seconds"),
    ],
    ids=["wrong", "crash", "hang"],
)
def test_one_backends_failure_spares_the_others(
    misbehaviour, verdict, tmp_path, monkeypatch, capsys
):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nif [ "$3" = 0 ]; then {misbehaviour}; else echo $3 ok; fi\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert check.run(seconds=2) == 1
    output = capsys.readouterr().out.splitlines()
    assert verdict in output[2]
    assert sum(line.endswith(" ok") for line in output) >= 2


def test_a_small_error_is_wrong_and_an_exception_a_failure(monkeypatch, capsys):
    def flawed(case, backend, x, *rest):
        if x.dtype == torch.bfloat16:
            raise RuntimeError("no kernel image")
        return run(case, backend, x if backend == "reference" else x * 1.001, *rest)

    run = Recurrence.run
    monkeypatch.setattr(Recurrence, "run", flawed)
    monkeypatch.setenv("LSWM_KERNELS_PRINT_PLANS", "0")
    assert check_backend.main(["0"]) == WRONG
    fp32, bf16, _ = capsys.readouterr().out.splitlines()
    assert fp32.endswith("WRONG")
    assert bf16.endswith("FAILED: RuntimeError: no kernel image")


@pytest.mark.emulated
def test_triton_is_right_with_tf32_on():
    torch.set_float32_matmul_precision("high")
    try:
        with pretend_gpu():
            tf32 = next(check_backend.verdicts(ON_GPU["lswm-triton-plain"], GPU))
    finally:
        torch.set_float32_matmul_precision("highest")
    name, error, *_, verdict = tf32.split()
    assert (name, verdict) == ("tf32", "ok")
    assert float(error) > 1e-4  # far beyond fp32's limit, so TF32 was really used


@pytest.mark.emulated
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in ON_GPU]
)
def test_each_family_is_reached_and_right(name, monkeypatch, capsys):
    monkeypatch.setenv("LSWM_KERNELS_PRINT_PLANS", "1")
    with pretend_gpu() as pretence:
        status = check_backend.main([str(FAMILIES.index(ON_GPU[name]))])
    output = capsys.readouterr().out
    assert status == 0, output
    assert SIGNS.get(name, "") in output + repr(pretence.gpu.launches)


def test_check_says_how_to_get_the_cpu_kernels(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "instruction_set", lambda: "never_built")
    for name in ("library", "unavailable"):
        monkeypatch.setattr(cpu, name, getattr(cpu, name).__wrapped__)
    assert main(["check"]) == 0
    assert "install a C++17 compiler" in capsys.readouterr().out
