"""The benchmark's machinery. Nothing here asserts a time."""

import importlib
import sys
from unittest.mock import Mock, create_autospec

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks import gpu_report, records
from benchmarks.gpu_report import Stage
from benchmarks.speed import SUITES
from benchmarks.speed.__main__ import main
from lswm_kernels.bench import recurrence
from lswm_kernels.bench.measure import Case, Method, fair_conditions, measure
from lswm_kernels.bench.tables import timings
from lswm_kernels.runtime import devices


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


def test_a_run_that_is_killed_during_a_slow_build_keeps_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrence, "torch_rnn", lambda *_: sys.exit("killed"))
    monkeypatch.setattr(sys, "argv", ["speed", "recurrence", "--smoke", "--output", str(tmp_path)])
    with pytest.raises(SystemExit, match="killed"):
        main()
    (case,) = records.load(*tmp_path.glob("*.json"))["cases"]
    assert all(case["results"][name]["seconds"] > 0 for name in ("lswm", "reference loop"))
    assert "one sample" in timings([case])


def test_tf32_is_off_only_while_measuring():
    torch.set_float32_matmul_precision("high")
    try:
        with fair_conditions():
            assert not torch.backends.cuda.matmul.allow_tf32
            assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_cuda_graph_is_warmed_up_captured_and_measured(monkeypatch):
    cuda = create_autospec(torch.cuda)  # refuses names and arguments that torch lacks
    cuda.memory_allocated.return_value, cuda.max_memory_allocated.return_value = 100, 164
    cuda.Stream, cuda.CUDAGraph = Mock(), Mock()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr("lswm_kernels.bench.measure._SHORTEST_SAMPLE", 0)
    loop = Method(Mock())
    case = Case("case", {"graph": lambda: recurrence.under_cuda_graph(loop)})
    assert measure(case, torch.device("cuda"), seconds=0)["results"]["graph"]["peak_bytes"] == 64
    assert (loop.run.call_count, cuda.CUDAGraph().replay.call_count) == (2, 5)


@pytest.mark.parametrize(("suite", "rival"), [("recurrence", "FlashRNN LSTM"), ("conv", "cuDNN")])
def test_the_first_gpu_case_is_put_together(suite, rival, monkeypatch):
    h100 = devices.GpuLimits(90, 132, 227 * 1024, 50 * 2**20)
    monkeypatch.setattr(devices, "gpu_limits", lambda device: h100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=2**36))
    cases = importlib.import_module(f"benchmarks.speed.{suite}").cases
    with FakeTensorMode():
        case = next(cases(torch.device("cuda"), smoke=False))
    assert "bfloat16" in case.name and rival in case.methods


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
    summary = (tmp_path / "summary.md").read_text()
    assert summary.count("FAILED") == 2
    assert "skipped: install no-such-program" in summary
    assert (tmp_path / "last.log").read_text() == "reached\n"


def test_the_gpu_report_cannot_take_eight_minutes(tmp_path):
    plan = gpu_report.rounds(tmp_path, smoke=False)
    assert sum(max(s.seconds + gpu_report._GRACE for s in stages) for stages in plan) <= 470
