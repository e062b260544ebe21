"""Runs an experiment's variants seed by seed, and makes its report from what was stored."""

import importlib
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import records
from benchmarks.experiments.settings import Runs, Settings


class CannotRun(Exception):
    """A mistake that the user can mend; the message says how."""


def run(
    name: str,
    settings: Settings,
    output: Path,
    seeds: int | None = None,
    only: Sequence[str] = (),
    resume: bool = False,
) -> None:
    """Stores `output`/`name`.json after each run. `only` leaves the other variants as stored."""
    experiment, path = _experiment(name), output / f"{name}.json"
    variants = experiment.variants(settings)
    if unknown := set(only) - set(variants):
        raise CannotRun(f"{name} has no variant {unknown.pop()!r}; it has {list(variants)}")
    record: dict[str, Any] = {
        "environment": records.environment(settings.device),
        "settings": {
            "scale": settings.scale,
            "smoke": settings.smoke,
            "text": settings.text and settings.text.name,
        },
        "runs": {variant: [] for variant in variants},
        "other_environments": {},  # of the variants whose runs were kept from another one
    }
    if path.exists() and (resume or only):
        kept = [variant for variant in variants if resume or variant not in only]
        _keep_stored_runs(record, path, kept)
    pending = [
        (variant, seed)
        for seed in range(seeds or settings.size(experiment.SEEDS, 1))
        for variant in only or variants
        if seed >= len(record["runs"][variant])
    ]
    for variant, _ in pending:
        if variant in record["other_environments"]:
            raise CannotRun(f"{variant!r} ran on other hardware or versions; redo it with --only")
    for variant, seed in (progress := tqdm(pending, unit="run")):
        progress.set_description(f"{variant}, seed {seed}")
        torch.manual_seed(seed)
        start = time.process_time()
        measurements = variants[variant]()
        cost = {"cpu_seconds": round(time.process_time() - start, 1)}
        record["runs"][variant].append(_rounded({"seed": seed, **cost, **measurements}))
        records.save(path, record)


def report(name: str, output: Path) -> str:
    """Draws the figures into `output`, and returns the tables."""
    experiment, path = _experiment(name), output / f"{name}.json"
    if not path.exists():
        raise CannotRun(f"{path} does not exist; run {name} without --report first")
    record = records.load(path)
    runs: Runs = {variant: seeds for variant, seeds in record["runs"].items() if seeds}
    for file_name, figure in experiment.figures(runs).items():
        figure.savefig(output / f"{file_name}.png", dpi=100)
    return f"{experiment.tables(runs)}\n{records.describe(record['environment'])}"


def _experiment(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.experiments.{name.replace('-', '_')}")


def _keep_stored_runs(record: dict[str, Any], path: Path, variants: list[str]) -> None:
    stored = records.load(path)
    for key, now in record["settings"].items():
        if (then := stored["settings"][key]) != now:
            raise CannotRun(f"cannot add to {path}: its {key} is {then}, not {now}")
    for variant in variants:
        if runs := stored["runs"].get(variant):
            record["runs"][variant] = runs
            environment = stored.get("other_environments", {}).get(variant, stored["environment"])
            if environment | {"date": None} != record["environment"] | {"date": None}:
                record["other_environments"][variant] = environment


def _rounded(value: Any) -> Any:
    """Seven digits hold all that a float32 says."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value
