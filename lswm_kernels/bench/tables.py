"""Results as text, and the hardware and versions that gave them."""

import datetime
import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lswm_kernels.runtime import cpu

TIMINGS_LEGEND = (
    "Times are medians, and the spread is the interquartile range. "
    "A ratio above 1 means slower than the case's first row."
)
_RIVALS_AND_TOOLS = (
    "triton",
    "cuda-bindings",
    "flashrnn",
    "flashfftconv",
    "nvidia-cudnn-frontend",
    "causal-conv1d",
    "subquadratic-ops-torch-cu12",
    "subquadratic-ops-torch-cu13",
)


def environment(device: torch.device) -> dict[str, Any]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    processor = torch.cpu.get_capabilities()["cpu_name"]
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "instruction_set": cpu.instruction_set(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{name: installed[name] for name in _RIVALS_AND_TOOLS if name in installed},
    }


def describe(environment: dict[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in environment.items())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], aligned: bool = False) -> str:
    """In Markdown. `aligned` pads the columns, for a terminal."""
    lines = [list(map(str, line)) for line in (header, ["---"] * len(header), *rows)]
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*lines, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def timings(cases: list[dict[str, Any]], aligned: bool = False) -> str:
    """Of what `measure` returned."""
    rows = []
    for case in cases:
        for index, (name, result) in enumerate(case["results"].items()):
            label = "" if index else case["name"]
            error = "" if result.get("error") is None else f"{result['error']:.1e}"
            if "seconds" not in result:
                why = " ".join(result.get("failure", result.get("absent", "")).split())
                rows.append([label, name, "", "", "", "", error, why])
                continue
            time = duration(result["seconds"]) + (" a step" if case["steps"] > 1 else "")
            ratio = ratio_to_first(case, result)
            spread = f"{result['spread']:.0%}" if result["samples"] > 1 else "one sample"
            cells = [time, spread, f"{ratio:.2f}" if ratio else "", _memory(result)]
            rows.append([label, name, *cells, error, result["note"]])
    header = ["Case", "Method", "Time", "Spread", "Ratio", "Peak memory", "Error", "Note"]
    return table(header, rows, aligned)


def _memory(result: dict[str, Any]) -> str:
    if result["peak_bytes"] is None:
        return ""
    mebibytes, share = round(result["peak_bytes"] / 2**20), result["share"]
    if share == 1:
        return f"{mebibytes:,} MiB"
    return f"{mebibytes:,} MiB for {share:.0%} of it" if mebibytes else ""


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def ratio_to_first(case: dict[str, Any], result: dict[str, Any]) -> float | None:
    first = next(iter(case["results"].values()))
    return result["seconds"] / first["seconds"] if "seconds" in first else None
