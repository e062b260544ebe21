"""The GPU report's stages and time limits, on a CPU."""

import sys

from benchmarks import gpu_report
from benchmarks.gpu_report import Stage


def test_the_gpu_report_runs_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["report", "--smoke", "--patience=3", f"--output={tmp_path}"])
    assert gpu_report.main() == 0
    assert "1 passed" in (tmp_path / "tests.log").read_text()
    assert list(tmp_path.glob("speed-recurrence-*.json"))


def test_the_gpu_report_goes_on_past_failures(tmp_path):
    plan = [
        [Stage("fails", 60, ["false"]), Stage("absent", 60, ["no-such-program"])],
        [Stage("hangs", 0.2, ["sleep", "600"])],
        [Stage("last", 60, ["echo", "reached"])],
    ]
    assert not gpu_report.report(plan, tmp_path, patience=1)
    summary = (tmp_path / "summary.md").read_text()
    assert summary.count("FAILED") == 2
    assert "skipped: install no-such-program" in summary
    assert (tmp_path / "last.log").read_text() == "reached\n"


def test_the_gpu_report_cannot_take_eight_minutes(tmp_path):
    plan = gpu_report.rounds(tmp_path, smoke=False)
    assert sum(max(s.seconds + gpu_report._GRACE for s in stages) for stages in plan) <= 470
