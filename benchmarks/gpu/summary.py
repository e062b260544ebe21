"""What the stages found, as one page of Markdown."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks import records
from benchmarks.gpu.stages import FAILED, PASSED, SKIPPED, Result, Stage
from benchmarks.speed import headline
from lswm_kernels.bench.tables import TIMINGS_LEGEND, timings

_LINES_OF_A_FAILURE = 40


class Round(NamedTuple):
    """Its stages end before the next round starts."""

    title: str
    stages: list[Stage]
    workers: int = 1  # whatever is timed runs alone
    findings: Callable[[list[Result]], str] = lambda results: ""  # for the summary


def _fenced(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in ("```", *lines, "```")) if lines else ""


def verdicts(results: list[Result]) -> str:
    lines = (x for r in results if r.stage.name.startswith("check") for x in r.output.splitlines())
    verdicts = sorted(
        (x for x in lines if x.startswith(("lswm ", "fft_conv "))), key=lambda x: x[:16]
    )
    return "Relative errors are for the output / the worst gradient.\n\n" + _fenced(verdicts)


def speed_ups(results: list[Result]) -> str:
    paths = (result.log.with_suffix(".json") for result in results)
    cases = [records.load(path) for path in paths if path.exists()]
    table = headline.table(headline.bars([{"cases": cases}]), rival="Main rival")
    return f"{table}\n{TIMINGS_LEGEND}\n\n{timings(cases)}"


def whole_output(results: list[Result]) -> str:
    return "\n".join(result.output for result in results)


def last_lines(results: list[Result]) -> str:
    return _fenced([f"{r.stage.name}: {x}" for r in results for x in r.output.splitlines()[-1:]])


class Summary:
    def __init__(self, plan: list[Round]) -> None:
        self.plan, self.start = plan, time.monotonic()
        self.results: dict[str, Result] = {}
        self.ends: dict[str, float] = {}  # seconds from the start, by stage

    def add(self, result: Result) -> None:
        self.results[result.stage.name] = result
        self.ends[result.stage.name] = time.monotonic() - self.start

    def of(self, each: Round) -> list[Result]:
        return [self.results[stage.name] for stage in each.stages if stage.name in self.results]

    @property
    def verdict(self) -> str:
        if any(result.outcome == FAILED for result in self.results.values()):
            return FAILED
        finished = all(len(self.of(each)) == len(each.stages) for each in self.plan)
        return PASSED if finished else "UNFINISHED"

    def overview(self) -> str:
        rows = []
        for each in self.plan:
            counts = Counter(result.outcome for result in self.of(each))
            ends = [self.ends[result.stage.name] for result in self.of(each)]
            outcomes = [counts[outcome] or "" for outcome in (PASSED, FAILED, SKIPPED)]
            left = len(each.stages) - len(ends) or ""
            rows.append([each.title, *outcomes, left, f"{max(ends):.0f} s" if ends else ""])
        table = records.table(["Round", "Passed", "Failed", "Skipped", "Not run", "Ended at"], rows)
        others = [f"- {status_line(x)}\n" for x in self.results.values() if x.outcome != PASSED]
        return f"**Verdict: {self.verdict}**\n\n{table}\n{''.join(others)}"

    def section(self, each: Round) -> str:
        findings = self.of(each) and each.findings(self.of(each))
        return f"## {each.title}\n\n{findings}\n" if findings else ""

    def page(self) -> str:
        return "".join([self.overview(), "\n", *map(self.section, self.plan), self._failures()])

    def _failures(self) -> str:
        failed = (result for result in self.results.values() if result.outcome == FAILED)
        ends = {x.log.name: x.output.splitlines()[-_LINES_OF_A_FAILURE:] for x in failed}
        return "".join(f"## The end of {log}\n\n{_fenced(end)}\n" for log, end in ends.items())


def status_line(result: Result) -> str:
    reason = result.reason and f" ({result.reason})"
    return f"{result.stage.name}: {result.outcome}{reason}, {result.seconds:.0f} s"
