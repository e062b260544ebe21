"""Speed beside the fastest rivals, in one run. A suite is a module with `cases`."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from lswm_kernels.bench.measure import Case, Headline

SUITES = ("recurrence", "conv", "long_sequences", "generation")
SECONDS_PER_METHOD = {"cpu": 0.5, "cuda": 0.3}


class Planned(NamedTuple):
    """A case without its tensors, so that listing or skipping it costs nothing."""

    name: str
    prepare: Callable[[], Case]
    curve: tuple[str, int] | None = None
    headline: Headline | None = None

    def case(self) -> Case:
        torch.manual_seed(0)
        return replace(self.prepare(), name=self.name, curve=self.curve, headline=self.headline)


def planned(suite: str, device: torch.device, smoke: bool) -> list[Planned]:
    return list(importlib.import_module(f"{__name__}.{suite}").cases(device, smoke))
