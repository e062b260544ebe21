"""The benchmark's machinery. Nothing here asserts a time."""

import sys

import pytest
import torch

from benchmarks import gpu_report, records
from benchmarks.gpu_report import Stage
from benchmarks.speed import SUITES
from benchmarks.speed.__main__ import main
from lswm_kernels.bench.measure import Case, Method, measure
from lswm_kernels.bench.tables import timings


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_runs_and_stores_its_results(suite, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["speed", suite, "--smoke", "--output", str(tmp_path)])
    assert main() == 0
    (path,) = tmp_path.glob("*.json")
    record = records.load(path)
    assert record["environment"]["torch"] == torch.__version__
    results = [result for case in record["cases"] for result in case["results"].values()]
    assert [result for result in results if "failure" in result] == []
    assert 0 < results[0]["error"] < 1e-2 and results[0]["seconds"] > 0
    assert record["cases"][0]["name"] in path.with_suffix(".md").read_text()
    assert path.with_suffix(".png").exists()


def test_a_wrong_or_broken_method_is_not_timed():
    def missing():
        raise ImportError

    methods = {
        "right": lambda: Method(list, error=1e-7, limit=1e-5),
        "wrong": lambda: Method(list, error=1e-3, limit=1e-5),
        "nan": lambda: Method(list, error=torch.nan, limit=1e-5),
        "broken": lambda: Method(lambda: 1 / 0),
        "missing": missing,
    }
    case = measure(Case("case", methods), torch.device("cpu"), seconds=0)
    assert [name for name, result in case["results"].items() if "seconds" in result] == ["right"]
    assert all(why in timings([case]) for why in ("wrong", "ZeroDivision", "not installed"))


@pytest.mark.parametrize("path", sorted(records.RESULTS.glob("speed-*.json")), ids=lambda p: p.stem)
def test_stored_tables_come_from_the_stored_data(path):
    assert timings(records.load(path)["cases"]) in path.with_suffix(".md").read_text()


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
    assert (tmp_path / "summary.md").read_text().count("FAILED") == 3
    assert (tmp_path / "last.log").read_text() == "reached\n"


def test_the_gpu_report_cannot_take_eight_minutes(tmp_path):
    plan = gpu_report.rounds(tmp_path, smoke=False)
    assert sum(max(s.seconds + gpu_report._GRACE for s in stages) for stages in plan) <= 470
