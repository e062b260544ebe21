"""The GPU report: its stages and verdict on a CPU, and its GPU code on a pretended GPU."""

import os
import sys
import time
from unittest import mock

import pytest

from benchmarks import gpu_report, records
from benchmarks.gpu import constants, headline_case
from benchmarks.gpu.probes import Probes
from benchmarks.gpu.stages import Stage
from benchmarks.gpu.summary import Round
from benchmarks.gpu_report import Planner
from benchmarks.speed import SUITES, planned
from lswm_kernels.bench import recurrence
from lswm_kernels.cli.families import FAMILIES
from lswm_kernels.recurrence.backends import triton as triton_backend
from lswm_kernels.runtime import devices
from tests.harness.cuda_compile import compile_for
from tests.harness.pretend import GPU, pretend_gpu
from tests.harness.targets import NVIDIA


def shell(name, script, **options):
    return Stage(name, 60, ["sh", "-c", script], **options)


def summary_of(tmp_path, *stages, passes):
    assert gpu_report.report([Round("Round", list(stages), 2)], tmp_path) == passes
    return (tmp_path / "summary.md").read_text("utf-8")


def test_it_runs_on_a_cpu(tmp_path, monkeypatch):
    only = ["--only", "check", "compile-conv", "headline-recurrence-0", "stress"]
    monkeypatch.setattr(sys, "argv", ["", "--smoke", "--patience=3", f"--output={tmp_path}", *only])
    assert gpu_report.main() == 0
    summary = (tmp_path / "summary.md").read_text("utf-8")
    assert all(part in summary for part in ("Verdict: passed", " ok\n", "| nn.LSTM |", "1 passed"))


def test_it_goes_on_past_failures(tmp_path):
    summary = summary_of(
        tmp_path,
        shell("fails", "echo the reason; exit 2"),
        Stage("absent", 60, ["no-such-program"]),
        Stage("hangs", 0.2, ["sleep", "600"]),
        shell("last", "echo reached"),
        passes=False,
    )
    for line in ("fails: FAILED (status 2)", "absent: FAILED", "hangs: FAILED (not done in 0.2 s)"):
        assert f"- {line}" in summary
    assert "Verdict: FAILED" in summary and "the reason" in summary
    assert (tmp_path / "logs" / "last.log").read_text() == "reached\n"


def test_only_a_sanitizer_that_cannot_run_is_skipped(tmp_path):
    with pretend_gpu():
        (refusal,) = {stage.refusal for stage in Planner(tmp_path, False, 1)._sanitizers()}
    refuses = shell("a", "echo '========= Error: Device not supported'; exit 1", refusal=refusal)
    absent = Stage("b", 60, ["no-such-program"], refusal=refusal)
    assert summary_of(tmp_path, refuses, absent, passes=True).count(": skipped (") == 2
    finds = shell("c", "echo '========= Invalid __global__ read'; exit 1", refusal=refusal)
    assert "c: FAILED" in summary_of(tmp_path, finds, passes=False)


def test_an_interrupted_report_does_not_pass_and_leaves_no_process(tmp_path):
    file = tmp_path / "pid"

    def interrupt(seconds):
        if file.exists() and file.read_text():
            raise KeyboardInterrupt

    with mock.patch("benchmarks.gpu.stages.time", wraps=time, sleep=interrupt):
        summary = summary_of(
            tmp_path, shell("a", f"echo $$ > {file}; exec sleep 600"), passes=False
        )
    assert "Verdict: UNFINISHED" in summary
    with pytest.raises(ProcessLookupError):
        os.kill(int(file.read_text()), 0)


def stages_on_a_gpu(tmp_path, patience=1):
    with pretend_gpu():
        planner = Planner(tmp_path, False, patience)
        rounds = planner.first_rounds() + planner.later_rounds()
    return rounds, [stage for each in rounds for stage in each.stages]


def test_every_family_is_checked_first_and_every_headline_is_timed_next(tmp_path):
    (gpu, cpu, timing, *_), stages = stages_on_a_gpu(tmp_path)
    assert len({stage.name for stage in stages}) == len(stages)

    def families(stages, start):
        commands = (stage.command for stage in stages if stage.name.startswith(start))
        return sorted(
            int(x) for words in commands for x in words[words.index(gpu_report._CHECK) + 1 :]
        )

    assert families(gpu.stages + cpu.stages, "check") == list(range(len(FAMILIES)))
    kernels = [i for i, x in enumerate(FAMILIES) if x.backend in ("cuda", "triton")]
    assert families(stages, "memcheck") == families(stages, "racecheck") == kernels
    headlines = [case for suite in SUITES for case in planned(suite, GPU, False) if case.headline]
    assert timing.workers == 1 and len(timing.stages) == len(headlines)
    compiling = [stage.command for stage in gpu.stages]
    assert all(stage.command[:-1] in compiling for stage in timing.stages)


def test_patience_scales_every_limit(tmp_path):
    (_, usual), (_, patient) = (stages_on_a_gpu(tmp_path, patience) for patience in (1, 3))
    for first, second in zip(usual, patient, strict=True):
        assert second.seconds == 3 * first.seconds and first.seconds < 600
        assert [
            word.replace("--timeout=240", "--timeout=720") for word in first.command
        ] == second.command


@pytest.fixture
def quick_clock(monkeypatch):
    """A stand-in, by which a call takes longer the more it is asked to do."""

    def seconds(run, repeats, device):
        counts = [x for x in getattr(run, "args", ()) if isinstance(x, int)]
        return 0.1 * (1 + sum(counts))

    monkeypatch.setattr(devices, "seconds", seconds)
    monkeypatch.setattr("gc.collect", lambda: 0)


def time_headline(suite, path):
    index = [bool(case.headline) for case in planned(suite, GPU, smoke=True)].index(True)
    with (
        mock.patch.object(sys, "argv", ["", suite, str(index), "--smoke", f"--json={path}"]),
        pretend_gpu(),
    ):
        return headline_case.main()


@pytest.mark.emulated
@pytest.mark.parametrize(
    "suite", [*SUITES[:2], *(pytest.param(x, marks=pytest.mark.exhaustive) for x in SUITES[2:])]
)
def test_a_headline_case_on_gpu_kernels(suite, tmp_path, quick_clock):
    assert time_headline(suite, tmp_path / "case.json") is None
    case = records.load(tmp_path / "case.json")
    _, ours, (rival, *_) = case["headline"]
    assert {ours, rival} <= case["results"].keys()
    assert all(result["samples"] >= 3 for result in case["results"].values())


@pytest.mark.emulated
def test_a_wrong_second_backend_or_a_missing_rival_fails_its_case(
    tmp_path, quick_clock, monkeypatch
):
    def doubled(call, *plan):
        state = forward(call, *plan)
        call.y.mul_(2)
        return state

    forward = triton_backend.forward
    monkeypatch.setattr(triton_backend, "forward", doubled)
    assert time_headline("recurrence", tmp_path / "case.json").endswith("e-04 (lswm, triton)")
    monkeypatch.setattr(recurrence, "torch_rnn", mock.Mock(side_effect=RuntimeError("no cuDNN")))
    assert time_headline("recurrence", tmp_path / "case.json").startswith("nn.LSTM was not timed")


@pytest.mark.emulated
def test_the_constants_stage_on_gpu_kernels(quick_clock, monkeypatch, capsys):
    """Each probe checks its own result, and the executor looks for races in it."""
    monkeypatch.setattr(sys, "argv", ["", "--smoke"])
    with pretend_gpu():
        constants.main()
    output = capsys.readouterr().out
    for name in (
        "GRID_EXCHANGE",
        "_WAITS",
        "_L2_BYTES",
        "BETWEEN_SMS",
        "_BARRIER_CYCLES",
        "_SPLIT",
    ):
        assert f"| `{name}` |" in output
    assert "| L = 64, K = 64 |" in output


@pytest.mark.compile
@pytest.mark.parametrize("target", NVIDIA, ids=lambda target: f"sm{target.arch}")
def test_the_probes_compile_without_spills(target):
    clustered = [("relay", 32, 4)] * (target.arch >= 90)
    for name, threads, cluster in [
        ("chase", 32, 1),
        ("stream", 256, 1),
        ("exchange", 256, 1),
        ("fence", 256, 1),
        *clustered,
    ]:
        kernel = Probes._kernel(name, threads, target.shared_memory, cluster=cluster)
        assert compile_for(kernel, target).stack == 0


@pytest.mark.parametrize("module", constants.FITTED, ids=["cuda", "triton"])
def test_the_fit_recovers_the_constants_that_made_its_times(module, quick_clock):
    with pretend_gpu():
        probes = Probes(GPU, smoke=True)
        plans = {sweep: constants.planned(sweep, probes) for sweep in constants.SWEEPS}
    names, probed = constants.FITTED[module], next(x for x in vars(module) if "L2_BYTES" in x)
    truth = {
        name: getattr(module, name) * x
        for name, x in zip(names, (1.6, 0.6, 1.3, 0.8), strict=False)
    }
    with mock.patch.multiple(module, **truth, **{probed: 45}):
        timed = [constants.Timed(x, *plan, plan[1]()) for x, plan in plans.items() if plan[1]]
    found = constants.fitted(module, [constants.Constant(module, probed, 45, "")], timed)
    assert {each.name: each.measured for each in found} == pytest.approx(truth, rel=0.01)
