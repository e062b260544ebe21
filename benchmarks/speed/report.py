"""The table and the plot of a stored run."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import records
from lswm_kernels.bench.tables import TIMINGS_LEGEND, duration, ratio_to_first, timings


def write(path: Path) -> None:
    """Writes a .md and a .png beside the JSON file at `path`, from that file alone."""
    record = records.load(path)
    text = (
        f"# {record['suite']}\n\n{records.describe(record['environment'])}\n\n{TIMINGS_LEGEND}\n\n"
    )
    path.with_suffix(".md").write_text(text + timings(record["cases"]))
    _figure(record).savefig(path.with_suffix(".png"), dpi=90)


def _timed(case: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: result for name, result in case["results"].items() if "seconds" in result}


def _figure(record: dict[str, Any]) -> Figure:
    """Bars for the cases that stand alone, then time and memory for each curve."""
    curves, alone = defaultdict(list), []
    for case in record["cases"]:
        (curves[case["curve"][0]] if case["curve"] else alone).append(case)
    bars = sum(len(_timed(case)) + 1.5 for case in alone)
    heights = ([1 + 0.2 * bars] if alone else []) + [3.2] * len(curves) or [1]
    figure = Figure(figsize=(9, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"{record['suite']} on {record['environment']['hardware']}")
    panels = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat)
    if alone:
        _draw_bars(panels.pop(0).subplots(), alone)
    for panel, (title, cases) in zip(panels, curves.items(), strict=False):
        panel.suptitle(title, fontsize=10)
        _draw_curves(*panel.subplots(1, 2), cases)
    return figure


def _draw_bars(axes: Axes, cases: list[dict[str, Any]]) -> None:
    y, ticks = 0.0, {}
    for case in cases:
        axes.text(
            0.01, y, case["name"], transform=axes.get_yaxis_transform(), weight="bold", size=8
        )
        for index, (name, result) in enumerate(_timed(case).items()):
            if ratio := ratio_to_first(case, result):
                y -= 1
                bar = axes.barh(y + 0.2, ratio, color="C0" if index == 0 else "0.7")
                axes.bar_label(bar, [f" {ratio:.3g}×  {duration(result['seconds'])}"], size=8)
                ticks[y + 0.2] = name
        y -= 1.5
    axes.set_yticks(list(ticks), list(ticks.values()), size=8)
    axes.set(xscale="log", xlabel="time over that of the first bar", ylim=(y + 0.7, 1.2))
    axes.margins(x=0.2)


def _draw_curves(time: Axes, memory: Axes, cases: list[dict[str, Any]]) -> None:
    lines = defaultdict(list)
    for case in cases:
        for name, result in _timed(case).items():
            lines[name].append((case["curve"][1], result["seconds"] * case["steps"], result))
    for index, (name, points) in enumerate(lines.items()):
        style = {"marker": "o", "markersize": 3, "color": f"C{index}"}
        time.loglog([p[0] for p in points], [p[1] for p in points], label=name, **style)
        peaks = {x: (r["peak_bytes"] or 0) / 2**20 for x, _, r in points if r["share"] == 1}
        memory.loglog(list(peaks), [max(peak, 1) for peak in peaks.values()], **style)
    time.set_ylabel("seconds")
    memory.set_ylabel("peak memory, MiB (1 at least)")
    time.legend(fontsize=8)
