"""One page of tables, and its plots, from the stored results of every suite on a device."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import records
from benchmarks.speed import SUITES, headline
from lswm_kernels.bench.tables import TIMINGS_LEGEND, timings

Record = dict[str, Any]


def write(folder: Path, device: str) -> None:
    """Reads speed-SUITE-`device`.json. Writes speed-`device`.md, and the plots that it shows."""
    suites = load(folder, device)
    if not suites:
        return
    (folder / f"speed-{device}.md").write_text(page(suites, device), "utf-8")
    if bars := headline.bars(suites):
        figure = _bar_figure(bars, suites[0]["environment"])
        figure.savefig(folder / f"speed-{device}.png", dpi=110)
    for record in suites:
        if curves := _curves(record):
            _figure(curves).savefig(folder / _plot_name(record, device), dpi=90)


def load(folder: Path, device: str) -> list[Record]:
    paths = (folder / f"speed-{suite}-{device}.json" for suite in SUITES)
    return [records.load(path) for path in paths if path.exists()]


def page(suites: list[Record], device: str) -> str:
    parts = ["# Speed\n"]
    if bars := headline.bars(suites):
        parts += [headline.table(bars), f"![The same as a plot](speed-{device}.png)\n"]
    parts.append(f"{TIMINGS_LEGEND}\n")
    for record in suites:
        parts += [
            f"## {record['suite'].replace('_', ' ').capitalize()}\n",
            f"{records.describe(record['environment'])}\n",
            timings(record["cases"]),
        ]
        if unfinished := record.get("unfinished"):
            parts.append(f"**The run did not finish these cases:** {'; '.join(unfinished)}.\n")
        if _curves(record):
            parts.append(f"![Time and memory]({_plot_name(record, device)})\n")
    return "\n".join(parts)


def _bar_figure(bars: list[headline.Bar], environment: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for y, bar in enumerate(bars):
        axes.plot([min(bar.speed_ups), max(bar.speed_ups)], [y, y], color="0.8", linewidth=6)
        colors = ["C0" if speed_up >= 1 else "C3" for speed_up in bar.speed_ups]
        axes.scatter(bar.speed_ups, [y] * len(colors), 22, colors, zorder=3)
        text = f"   {headline.span(bar.speed_ups)} {bar.rivals}"
        axes.text(max(1, *bar.speed_ups), y, text, verticalalignment="center")
    every = [speed_up for bar in bars for speed_up in bar.speed_ups]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(0.5, 0.8 * min(every)), 5 * max(1, *every)))
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.xaxis.set(major_locator=LogLocator(2), major_formatter="{x:g}", minor_formatter="")
    axes.set_xlabel("speed over that of the fastest rival; a dot for each case")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params("y", length=0)
    figure.suptitle(f"{environment['hardware']}, torch {environment['torch'].partition('+')[0]}")
    return figure


def _plot_name(record: Record, device: str) -> str:
    return f"speed-{record['suite']}-{device}.png"


def _curves(record: Record) -> dict[str, list[Record]]:
    """The cases that share a plot, by its title."""
    curves = defaultdict(list)
    for case in record["cases"]:
        if case["curve"]:
            curves[case["curve"][0]].append(case)
    return curves


def _figure(curves: dict[str, list[Record]]) -> Figure:
    figure = Figure(figsize=(9, 3.2 * len(curves)), layout="constrained")
    panels = figure.subfigures(len(curves), squeeze=False).flat
    for panel, (title, cases) in zip(panels, curves.items(), strict=True):
        panel.suptitle(title, fontsize=10)
        _draw_curves(*panel.subplots(1, 2), cases)
    return figure


def _draw_curves(time: Axes, memory: Axes, cases: list[Record]) -> None:
    seconds, mebibytes = defaultdict(dict), defaultdict(dict)  # {method: {x: value}}
    for case in cases:
        x = case["curve"][1]
        for name, result in case["results"].items():
            if "seconds" in result:
                seconds[name][x] = result["seconds"] * case["steps"]
                if result["share"] == 1:
                    mebibytes[name][x] = max((result["peak_bytes"] or 0) / 2**20, 1)
    for index, name in enumerate(seconds):
        style = {"marker": "o", "markersize": 3, "color": f"C{index}", "label": name}
        for axes, points in ((time, seconds[name]), (memory, mebibytes[name])):
            axes.loglog(list(points), list(points.values()), **style)
    ticks = sorted(case["curve"][1] for case in cases)
    for axes in (time, memory):
        axes.set_xticks(ticks, [f"{x:,}" for x in ticks], fontsize=8)
        axes.set_xticks([], minor=True)
    time.set_ylabel("seconds")
    memory.set_ylabel("peak memory, MiB (1 at least)")
    time.legend(fontsize=8, frameon=False)
