"""Stored results: JSON with the hardware and versions that gave them, and tables made from it."""

import json
from pathlib import Path
from typing import Any

from lswm_kernels.bench.tables import describe, environment, table

__all__ = ["RESULTS", "describe", "environment", "load", "save", "table"]

RESULTS = Path(__file__).parent / "results"


def save(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())
