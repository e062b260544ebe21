"""The README's figures: for each headline case, our speed over the fastest rival's."""

from typing import Any, NamedTuple

from benchmarks import records
from lswm_kernels.bench.measure import Headline
from lswm_kernels.bench.tables import duration


class Bar(NamedTuple):
    label: str
    time: str  # ours
    rival: str
    speed_up: float


def bars(suites: list[dict[str, Any]]) -> list[Bar]:
    """The recurrence's come first."""
    cases = (case for record in suites for case in record["cases"] if case["headline"])
    found = [bar for case in cases if (bar := _bar(case))]
    return sorted(found, key=lambda bar: not bar.label.startswith("lswm"))


def _bar(case: dict[str, Any]) -> Bar | None:
    label, ours, rivals = Headline(*case["headline"])
    seconds = {name: r["seconds"] for name, r in case["results"].items() if "seconds" in r}
    timed = [name for name in rivals if name in seconds]
    if ours not in seconds or not timed:
        return None
    fastest = min(timed, key=seconds.__getitem__)
    time = duration(seconds[ours]) + (" a step" if case["steps"] > 1 else "")
    return Bar(label, time, fastest, seconds[fastest] / seconds[ours])


def table(bars: list[Bar], rival: str = "Fastest rival") -> str:
    rows = [[bar.label, bar.time, bar.rival, f"{bar.speed_up:.2f}×"] for bar in bars]
    return records.table(["Case", "Our time", rival, "Speed-up"], rows)
