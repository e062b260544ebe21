"""How a sweep is shared among threads. A pure function of shapes."""

import functools
from typing import NamedTuple

from lswm_kernels.runtime.counts import ceil_div

# Costs are in multiply-adds per matrix: one row of width d costs d² a step. Those of a crew, whose
# threads pass each step's values between their caches, were measured on an Ice Lake Xeon.
_CREW_PER_STEP, _CREW_PER_ROW = 8192, 5120
_WAKING_THREADS = 8 * 128**2
_FEATURES_PER_THREAD = 64  # the widest register tile


class Plan(NamedTuple):
    """The first three fields are LswmSweep's in csrc/cpu/recurrence/lswm.h."""

    row_groups: int
    crew_size: int
    pack_weights: bool
    threaded: bool


def _rows_that_hide_weight_loads(width: int) -> int:
    """With fewer rows than this, a step waits for its weights, from L2, L3 or memory."""
    return 2 if width <= 128 else 4 if width <= 768 else 12


@functools.lru_cache(maxsize=256)
def plan(rows: int, steps: int, heads: int, width: int, threads: int) -> Plan:
    # Packing costs d² once, and reading unpacked weights an extra d for each row and step.
    pack_weights = 8 * rows * steps >= width

    def step_cost(rows: int) -> int:
        return max(rows, _rows_that_hide_weight_loads(width)) * width**2

    if threads == 1 or steps * heads * step_cost(rows) < _WAKING_THREADS:
        return Plan(1, 1, pack_weights, threaded=False)

    def cost_in_groups(groups: int) -> int:
        return ceil_div(heads * groups, threads) * step_cost(ceil_div(rows, groups))

    groups = min(range(1, min(rows, threads) + 1), key=cost_in_groups)
    crew_size = min(threads, ceil_div(width, _FEATURES_PER_THREAD))
    cost_in_crew = heads * (step_cost(rows) // crew_size + _CREW_PER_STEP + rows * _CREW_PER_ROW)
    # Each group has its own copy of the weight's gradient, so a near tie goes to the crew.
    if cost_in_crew < cost_in_groups(groups) * (1.1 if width >= 512 and groups > 1 else 1):
        return Plan(1, crew_size, pack_weights, threaded=True)
    return Plan(groups, 1, pack_weights, threaded=True)
