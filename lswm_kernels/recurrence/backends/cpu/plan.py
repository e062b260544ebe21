"""How a sweep is shared among threads. A pure function of shapes."""

import functools
from typing import NamedTuple

from lswm_kernels.runtime.counts import ceil_div

# Costs are in multiply-adds per matrix: one row of width d costs d² a step.
_BARRIERS = 3 * 128**2  # sharing one step among threads
_WAKING_THREADS = 8 * 128**2
_FEATURES_PER_THREAD = 32  # the widest panel


class Plan(NamedTuple):
    """The first three fields are LswmSweep's in csrc/cpu/recurrence/lswm.h."""

    row_groups: int
    split_features: bool
    pack_weights: bool
    threaded: bool


def _rows_that_hide_weight_loads(width: int) -> int:
    """With fewer rows than this, a step waits for its weights, from L2, L3 or memory."""
    return 2 if width <= 128 else 4 if width <= 768 else 12


@functools.lru_cache(maxsize=256)
def plan(rows: int, steps: int, heads: int, width: int, threads: int) -> Plan:
    # Packing costs d² once, and reading unpacked weights an extra d for each row and step.
    pack_weights = 4 * rows * steps >= width
    fewest = _rows_that_hide_weight_loads(width)
    if threads == 1 or steps * heads * max(rows, fewest) * width**2 < _WAKING_THREADS:
        return Plan(1, False, pack_weights, threaded=False)

    def cost_by_rows(groups: int) -> int:
        return ceil_div(heads * groups, threads) * max(ceil_div(rows, groups), fewest) * width**2

    groups = min(range(1, min(rows, threads) + 1), key=cost_by_rows)
    sharers = min(threads, ceil_div(width, _FEATURES_PER_THREAD))
    cost_by_features = heads * (max(rows, fewest) * width**2 // sharers + _BARRIERS)
    # Each group has its own copy of the weight's gradient, so a near tie goes to the features.
    if cost_by_features < cost_by_rows(groups) * (1.1 if width >= 512 and groups > 1 else 1):
        return Plan(1, True, pack_weights, threaded=True)
    return Plan(groups, False, pack_weights, threaded=True)
