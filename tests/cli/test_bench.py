"""`lswm-kernels bench`. Nothing here asserts a time."""

import json
from unittest.mock import Mock

import pytest

from lswm_kernels import lswm
from lswm_kernels.bench import measure, recurrence
from lswm_kernels.cli import bench, main

SMALL = ["--batch-size=3", "--length=21", "--width=6", "--seconds=1e-9", "--device=cpu"]


@pytest.fixture(autouse=True)
def one_call_a_sample(monkeypatch):
    monkeypatch.setattr(measure, "_SHORTEST_SAMPLE", 0)
    monkeypatch.setattr(measure.gc, "collect", lambda: 0)


@pytest.mark.parametrize(
    ("options", "name", "largest_error"),
    [
        ("lswm", "1 × 6, B = 3, T = 21, float32", 1e-5),
        ("lswm --heads 2 --dtype bf16", "2 × 3, B = 3, T = 21, bfloat16", 1e-2),
        ("lswm --forward-only --dtype float64", "1 × 6, B = 3, T = 21, float64, forward", 1e-13),
        ("conv", "gated causal float32, B = 3, H = 6, L = 21, forward + backward", 1e-6),
        (
            "conv --taps 5 --circular --ungated --forward-only --dtype fp16",
            "ungated circular float16, B = 3, H = 6, L = 21, K = 5, forward",
            1e-3,
        ),
    ],
)
def test_it_measures_the_shape_asked_for(options, name, largest_error, capsys):
    assert main(["bench", *options.split(), *SMALL, "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    ours, *rivals = case["results"].values()
    assert case["name"] == name and 0 < ours["error"] < largest_error and rivals
    assert all(result["seconds"] > 0 and "peak_bytes" in result for result in (ours, *rivals))


def test_a_table_and_a_file(tmp_path, capsys):
    assert main(["bench", "lswm", *SMALL, "--json", str(tmp_path / "out.json")]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len({len(row) for row in rows}) == 1 and "Peak memory" in rows[0]
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert list(case["results"]) == [row.split("|")[2].strip() for row in rows[2:]]
    assert "nn.LSTM" in case["results"]


def test_a_wrong_kernel_fails(monkeypatch, capsys):
    def wrong(x, *parameters, backend):
        return lswm(x if backend else 1.01 * x, *parameters, backend=backend)

    monkeypatch.setattr(recurrence, "lswm", wrong)
    assert main(["bench", "lswm", *SMALL]) == 1
    assert "error: wrong" in capsys.readouterr().err


def test_ctrl_c_prints_the_results_so_far(monkeypatch, capsys):
    monkeypatch.setattr(recurrence, "reference_loop", Mock(side_effect=KeyboardInterrupt))
    assert main(["bench", "lswm", *SMALL]) == 130
    assert "nn.LSTM" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("lswm --heads 4", "--heads must divide --width"),
        ("lswm --backend cuda", "cannot use backend"),
        ("conv --backend fast", "backend must be one of"),
        ("conv --taps 22", "at most --length"),
        ("conv --json missing/x.json", "cannot save to missing/x.json: No such file"),
        ("lswm --json .", "it is a directory"),
    ],
)
def test_it_refuses_in_one_line(options, message, monkeypatch, capsys):
    monkeypatch.setattr(bench, "measure", Mock(side_effect=AssertionError("it has started")))
    assert main(["bench", *options.split(), *SMALL]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
