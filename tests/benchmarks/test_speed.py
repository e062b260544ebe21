"""The benchmark's machinery. Nothing here asserts a time."""

import re
import subprocess
import sys
from functools import partial
from unittest.mock import Mock, create_autospec

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks import records
from benchmarks.speed import SUITES, headline, planned, report
from benchmarks.speed.__main__ import main
from lswm_kernels import LSWM
from lswm_kernels.bench import recurrence
from lswm_kernels.bench.measure import Case, Method, fair_conditions, measure, our_failure
from lswm_kernels.bench.tables import timings
from lswm_kernels.runtime import devices
from tests.c_structs import assert_cpu_structs
from tests.harness.targets import H100

CPU = torch.device("cpu")
RIVALS = re.compile(r"nn\.|.*loop|FMA|rfft|.*conv1d|dot product|recomputing|Flash|cuDNN|subq")


@pytest.fixture(autouse=True)
def one_call_a_sample(monkeypatch):
    monkeypatch.setattr("lswm_kernels.bench.measure._SHORTEST_SAMPLE", 0)
    monkeypatch.setattr("benchmarks.speed.__main__.keep_freed_memory", lambda: None)
    monkeypatch.setattr("gc.collect", lambda *_: 0)


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_runs_and_stores_its_results(suite, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["speed", suite, "--smoke", "--output", str(tmp_path)])
    assert main() == 0
    (path,) = tmp_path.glob("*.json")
    record = records.load(path)
    assert record["environment"]["torch"] == torch.__version__
    results = [result for case in record["cases"] for result in case["results"].values()]
    assert [result for result in results if "failure" in result] == []
    assert record["unfinished"] == []
    for case in record["cases"]:
        for name, result in case["results"].items():
            assert result["ours"] == (not RIVALS.match(name)), name
            assert not result["ours"] or result["error"] is not None or "chaotic" in case["name"]
    for case in record["cases"]:
        assert ("with_default_allocator" in case) == bool(case["headline"])
    assert 0 < results[0]["error"] < 1e-2 and results[0]["seconds"] > 0
    page = (tmp_path / "speed-cpu.md").read_text("utf-8")
    assert record["cases"][0]["name"] in page
    assert {plot.name for plot in tmp_path.glob("*.png")} == set(re.findall(r"\((.*png)\)", page))


def test_a_headline_is_against_the_fastest_rival_that_ran():
    times = {"ours": 2.0, "slow": 9.0, "fast": 3.0, "no rival": 1.0}
    results = {name: {"seconds": time} for name, time in times.items()} | {"broken": {}}
    cases = [
        {"headline": ["label", ours, ["slow", "broken", "fast"]], "steps": 1, "results": results}
        for ours in ("ours", "broken")
    ]
    assert headline.bars([{"cases": cases}]) == [("label", "fast", [1.5], [])]


def test_a_headline_gives_the_range_of_its_cases_under_each_allocator():
    def case(equal, default):
        equal, default = (
            {"ours": {"seconds": 1}, "rival": {"seconds": x}} for x in (equal, default)
        )
        return {
            "headline": ["label", "ours", ["rival"]],
            "results": equal,
            "with_default_allocator": default,
        }

    bars = headline.bars([{"cases": [case(6, 9), case(0.5, 2), case(3, 3)]}])
    assert headline.table(bars).endswith("| label | 3 | rival | 0.5-6.0× | 2.0-9.0× |\n")


def test_freed_memory_is_kept_for_every_method():
    script = (
        "import resource, torch; from benchmarks.speed.__main__ import keep_freed_memory\n"
        "def faults():\n"
        "    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt; torch.ones(2**25)\n"
        "    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before\n"
        "fresh = faults(); keep_freed_memory(); print(fresh, min(faults() for _ in range(8)))"
    )
    fresh, kept = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert kept < fresh / 10


def test_the_fma_peak_takes_what_it_is_given():
    assert_cpu_structs("cpu/bench/fma_peak.cpp", {"LswmFmaPeak": recurrence.FmaPeak})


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


@pytest.mark.parametrize(
    ("second", "ours", "fails"),
    [
        (Method(list, error=1.0, limit=0.1), 2, True),
        (Method(list, error=1.0, limit=0.1), 1, True),
        (Method(lambda: 1 / 0), 2, True),
        (Method(lambda: __import__("not_installed")), 2, True),
        (Method(lambda: 1 / 0), 1, False),
    ],
    ids=["ours is wrong", "a rival is wrong", "ours breaks", "ours is absent", "a rival breaks"],
)
def test_every_method_of_ours_counts(second, ours, fails):
    case = Case("case", {"first": lambda: Method(list), "second": lambda: second}, ours=ours)
    assert ("(second)" in (our_failure(measure(case, CPU, seconds=0)) or "")) == fails


def test_a_wrong_layer_fails_the_run(monkeypatch, capsys, tmp_path):
    def doubled(layer, *arguments):
        y, state = forward(layer, *arguments)
        return y * (1 if layer.backend == "reference" else 2), state

    forward = LSWM.forward
    monkeypatch.setattr(LSWM, "forward", doubled)
    monkeypatch.setattr(sys, "argv", ["speed", "recurrence", "--smoke", f"--output={tmp_path}"])
    assert main() == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert len(failures) == 5  # training, inference, both ways, TF32 and the single step
    assert all(line.endswith("(LSWM, the whole layer)") for line in failures)


def test_cases_that_are_left_out_fail_the_run(monkeypatch, capsys, tmp_path):
    arguments = ["speed", "conv", "--smoke", f"--output={tmp_path}"]
    monkeypatch.setattr(sys, "argv", [*arguments, "--budget=0"])
    assert main() == 1
    _, *others = (case.name for case in planned("conv", CPU, smoke=True))
    assert records.load(*tmp_path.glob("*.json"))["unfinished"] == others
    assert capsys.readouterr().out.count("left out for lack of time") == len(others) > 0
    monkeypatch.setattr(sys, "argv", [*arguments, "--only=no such name"])
    with pytest.raises(SystemExit, match="2"):
        main()


def test_a_run_that_is_stopped_during_a_slow_build_keeps_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.__main__.with_default_allocator", lambda *_: {})
    monkeypatch.setattr(recurrence, "reference_loop", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(sys, "argv", ["speed", "recurrence", "--smoke", "--output", str(tmp_path)])
    with pytest.raises(KeyboardInterrupt):
        main()
    (case,) = records.load(*tmp_path.glob("*.json"))["cases"]
    assert all(case["results"][name]["seconds"] > 0 for name in ("lswm", "nn.LSTM"))
    assert case["results"]["lswm"]["samples"] == 3
    page = (tmp_path / "speed-cpu.md").read_text("utf-8")
    assert "one sample" in page and f"did not finish these cases:** {case['name']};" in page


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
    loop = Method(Mock())
    case = Case("case", {"graph": lambda: recurrence.under_cuda_graph(loop)})
    assert measure(case, torch.device("cuda"), seconds=0)["results"]["graph"]["peak_bytes"] == 64
    assert (loop.run.call_count, cuda.CUDAGraph().replay.call_count) == (2, 8)


@pytest.mark.parametrize(("suite", "rival"), [("recurrence", "FlashRNN LSTM"), ("conv", "cuDNN")])
def test_the_gpu_cases_are_put_together(suite, rival, monkeypatch):
    monkeypatch.setattr(devices, "gpu_limits", lambda device: H100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=2**36))
    monkeypatch.setattr("benchmarks.speed.recurrence._single_step", lambda _: Case("step", {}))
    with FakeTensorMode():
        cases = [case.case() for case in planned(suite, torch.device("cuda"), smoke=False)]
    for case in cases:
        assert [*case.methods][: case.ours] == [x for x in case.methods if not RIVALS.match(x)]
    assert "bfloat16" in cases[0].name and any(rival in case.methods for case in cases)
    assert len({case.name for case in cases}) == len(cases)


def test_flashrnn_gets_the_shapes_that_its_readme_gives(monkeypatch):
    def flashrnn(x, weight, bias, function, backend):
        assert (x.shape, weight.shape, bias.shape) == ((2, 5, 4, 3, 8), (4, 3, 8, 8), (4, 3, 8))
        return (x @ weight[0, 0] + bias).movedim(2, 0), None

    monkeypatch.setitem(sys.modules, "flashrnn", Mock(flashrnn=flashrnn))
    inputs = recurrence.Inputs.random(recurrence.Shape(torch.float32, 2, 5, 3, 8), CPU)
    y, *gradients = recurrence.flashrnn_lstm(inputs).run()
    assert y.shape == (2, 5, 3, 8) and len(gradients) == 3


def test_the_compiled_loop_computes_the_recurrence(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    inputs = recurrence.Inputs.random(recurrence.Shape(torch.float32, 2, 5, 3, 8), CPU)
    (build,) = recurrence.rivals_to_build(inputs, compiled=True).values()
    assert 0 < build().error < 1e-5


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_stored_page_comes_from_the_stored_data(device):
    if not (suites := report.load(records.RESULTS, device)):
        pytest.skip("no run is stored")
    assert report.page(suites, device) == (records.RESULTS / f"speed-{device}.md").read_text(
        "utf-8"
    )
