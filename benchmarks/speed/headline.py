"""The README's figures: our speed over the fastest rival's, as a range over each group of cases."""

from collections import defaultdict
from typing import Any, NamedTuple

from benchmarks import records
from lswm_kernels.bench.measure import Headline

Results = dict[str, dict[str, Any]]  # by method


class Bar(NamedTuple):
    """The headline cases that share a label."""

    label: str
    rivals: str  # each one that was the fastest in some case
    speed_ups: list[float]
    with_default_allocator: list[float]  # empty on a GPU, where torch's allocator serves all


def bars(suites: list[dict[str, Any]]) -> list[Bar]:
    """The recurrence's come first."""
    groups = defaultdict(list)
    for case in (case for record in suites for case in record["cases"] if case["headline"]):
        groups[case["headline"][0]].append(case)
    found = []
    for label, cases in groups.items():
        equal, default = (
            [won for case in cases if (won := _contest(case["headline"], case.get(key, {})))]
            for key in ("results", "with_default_allocator")
        )
        if equal:
            rivals = " or ".join(dict.fromkeys(rival for rival, _ in equal))
            found.append(Bar(label, rivals, *([x for _, x in each] for each in (equal, default))))
    return sorted(found, key=lambda bar: not bar.label.lower().startswith("lswm"))


def _contest(headline: list[Any], results: Results) -> tuple[str, float] | None:
    """The fastest rival that ran, and our speed over its speed."""
    _, ours, rivals = Headline(*headline)
    seconds = {name: result["seconds"] for name, result in results.items() if "seconds" in result}
    timed = [name for name in rivals if name in seconds]
    if ours not in seconds or not timed:
        return None
    fastest = min(timed, key=seconds.__getitem__)
    return fastest, seconds[fastest] / seconds[ours]


def span(speed_ups: list[float]) -> str:
    ends = dict.fromkeys(f"{extreme(speed_ups):.1f}" for extreme in (min, max) if speed_ups)
    return "-".join(ends) + "×" * bool(ends)


def table(bars: list[Bar], rival: str = "Fastest rival") -> str:
    header = ["Cases", "Count", rival, "Speed-up", "With the default allocator"]
    rows = [
        [label, len(speed_ups), rivals, span(speed_ups), span(with_default_allocator)]
        for label, rivals, speed_ups, with_default_allocator in bars
    ]
    columns = 4 + any(bar.with_default_allocator for bar in bars)
    return records.table(header[:columns], [row[:columns] for row in rows])
