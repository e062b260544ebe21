"""How the sweeps are laid out on a GPU: pure functions of shapes and limits."""

import functools
from dataclasses import dataclass, replace

import torch

from lswm_kernels.recurrence.backends.cuda import kernels
from lswm_kernels.recurrence.backends.cuda.layouts import (
    TF32,
    ClusterLayout,
    GridLayout,
    Layout,
    Precision,
)
from lswm_kernels.runtime import ceil_div
from lswm_kernels.runtime.devices import GpuLimits

MOST_STEPS = 2 * 10**9  # the time loops count in 32 bits
_CLUSTER_SEATS = 4
_EIGHT_SEATS_COST = 1.55  # the time of a cluster with eight seats, over that of one with four
_MOST_TURNS = 8  # what more turns park would crowd L2
# In steps. A longer ring needs fewer fences, but must stay in L2 beside what the sweep streams.
_SHORTEST_RING, _RING_WITH_TURNS, _RING = 4, 6, 16
_WIDTH_UNIT = 128  # of a large cluster or a grid

# For ranking a grid's layouts: the cycles of one sweep, fitted to the model in docs/cuda.md.
_WAITS = 2200  # two exchanges, and the first loads after each
_CELL, _PARKING = 700, 900  # for each feature of a thread in each turn
_LOAD = 32  # of 16 bytes by every thread, from shared memory or L2
_SPLIT = 100  # of an fp32 tile, with its products
_L2_BYTES = 39  # that reach an SM in a cycle


@dataclass(frozen=True)
class Plan:
    layout: Layout
    rows_per_turn: int
    turns: int
    jobs: int
    teams: int
    ring_steps: int = _SHORTEST_RING  # that a grid's ring holds at least

    def ring(self, steps: int) -> tuple[int, int]:
        """A grid's buffers, and its steps from fence to fence. A short sweep needs less room."""
        wanted = 2 * self.turns * max(_SHORTEST_RING, min(self.ring_steps, steps + 1))
        buffers = 1 << (wanted - 1).bit_length()
        return buffers, buffers // (4 * self.turns) - 1

    @property
    def rows_per_job(self) -> int:
        return self.turns * self.rows_per_turn

    @property
    def blocks(self) -> int:
        return self.teams * self.layout.blocks

    @property
    def name(self) -> str:
        """A cluster's blocks by the rows of its job, or a grid's features a block by its seats."""
        if isinstance(self.layout, GridLayout):
            return f"grid{self.layout.block_features}x{self.layout.seats}"
        return f"cluster{self.layout.blocks}x{self.rows_per_turn}"


def plan(
    limits: GpuLimits, precision: Precision, rows: int, heads: int, width: int, clusters: int = 0
) -> Plan:
    """The estimate's choice."""
    return next(iter(ranked_plans(limits, precision, rows, heads, width, clusters).values()))


@functools.lru_cache(maxsize=1024)
def ranked_plans(
    limits: GpuLimits, precision: Precision, rows: int, heads: int, width: int, clusters: int = 0
) -> dict[str, Plan]:
    """By name: the estimate's choice, and then the plans that are likeliest to beat it.

    `clusters` is how many clusters of `cluster_size` blocks the driver can run at once.
    """
    grids = [_on_grid(limits, layout, rows, heads) for layout in _grids(limits, precision, width)]
    grids.sort(key=functools.partial(cycles, limits))
    if (small := _small_team(limits, precision, width, _CLUSTER_SEATS)) is not None:
        # As few rows as lets all teams run at once, each on SMs of its own.
        teams = _small_teams(limits, small, clusters)
        fewest = min(_CLUSTER_SEATS, _spread(rows, heads, teams))
        first, *fuller = (
            _on_cluster(_small_team(limits, precision, width, each) or small, each, rows, heads)
            for each in (fewest, *(more for more in (2, 4) if fewest < more <= rows))
        )
        ranked = [first, *_spread_further(limits, first, rows, heads), *fuller[:1]]
        if small.blocks > 1 and small.dtype != torch.float32 and first.jobs > teams:
            ranked = _with_eight_seats(limits, first, rows, heads, teams)
        ranked += [*grids[:1], *fuller[1:], *grids[1:]] if width > 128 else fuller[1:]
    elif clusters and (large := large_cluster(limits, precision, width)):
        rows_per_job = min(_CLUSTER_SEATS, _spread(rows, heads, clusters))
        clustered = _on_cluster(large, rows_per_job, rows, heads)
        # Two waves of clusters take longer than a grid does.
        ranked = grids
        ranked.insert(0 if clustered.jobs <= clusters else 1, clustered)
    else:
        ranked = grids
    return {each.name: each for each in ranked}


def cluster_size(limits: GpuLimits, precision: Precision, width: int) -> int:
    """The blocks of the cluster that would hold this head; 1 if it would not be on a cluster."""
    layout = _small_team(limits, precision, width, 1) or large_cluster(limits, precision, width)
    return 1 if layout is None else layout.blocks


@functools.cache
def large_cluster(limits: GpuLimits, precision: Precision, width: int) -> ClusterLayout | None:
    """A cluster of 12 or 16 blocks, if one could hold the head. Not every device schedules it."""
    if not (_has_clusters(limits) and 256 < width <= 512 and precision != torch.float32):
        return None
    padded = width + -width % _WIDTH_UNIT
    layout = ClusterLayout(precision, padded, octets=1, features=1, blocks=padded // 32)
    return layout if kernels.holds_all_weights(layout, limits) else None


@functools.cache
def widest(limits: GpuLimits, precision: Precision) -> int:
    """Without a large cluster, which the driver may refuse."""
    width = 256 if _has_clusters(limits) else 128
    while _grids(limits, precision, width + _WIDTH_UNIT):
        width += _WIDTH_UNIT
    return width


def concurrent_rows(
    limits: GpuLimits, precision: Precision, heads: int, width: int, clusters: int = 0
) -> int:
    if (small := _small_team(limits, precision, width, _CLUSTER_SEATS)) is not None:
        teams = _small_teams(limits, small, clusters) * small.blocks_per_sm
        return _CLUSTER_SEATS * max(1, teams // heads)
    full = plan(limits, precision, 2**20, heads, width, clusters)
    teams = full.teams if full.layout.cooperative else clusters
    return full.rows_per_turn * max(1, teams // heads)


def cycles(limits: GpuLimits, chosen: Plan) -> float:
    """An estimate for one step of one sweep on a grid, for the whole batch."""
    layout = chosen.layout
    seat_bytes = 6 * layout.width * layout.itemsize
    rows = layout.seats if layout.seats > 8 else chosen.rows_per_turn
    room, tile_bytes = (
        kernels.storage(layout, limits, True, False),
        layout.threads * kernels.TILE_BYTES,
    )
    streamed = layout.tiles - room.register_tiles - room.shared_tiles
    loads = room.shared_tiles + streamed + layout.seats * seat_bytes // tile_bytes
    products = max((rows * seat_bytes + streamed * tile_bytes) / _L2_BYTES, loads * _LOAD)
    if layout.precision == torch.float32:
        products = products / 2 + layout.tiles * _SPLIT
    turn = products + layout.features * (_CELL + _PARKING * layout.takes_turns)
    return ceil_div(chosen.jobs, chosen.teams) * (_WAITS + chosen.turns * turn)


def _spread(rows: int, heads: int, teams: int) -> int:
    return ceil_div(rows, max(1, teams // heads))


def _small_team(
    limits: GpuLimits, precision: Precision, width: int, rows: int
) -> ClusterLayout | None:
    padded = max(32, 1 << (width - 1).bit_length())
    if padded <= 64:
        return ClusterLayout(precision, padded, octets=1, features=1, blocks=1)
    if _has_clusters(limits) and (padded == 256 or (padded == 128 and precision == torch.float32)):
        return ClusterLayout(precision, padded, octets=1, features=1, blocks=padded // 64)
    if padded == 128:
        return ClusterLayout(precision, padded, octets=2, features=1 if rows <= 2 else 2, blocks=1)
    return None


def _small_teams(limits: GpuLimits, layout: ClusterLayout, clusters: int) -> int:
    """How many find SMs of their own. A cluster lies within one group of SMs, so some go spare."""
    return clusters or max(1, limits.multiprocessors // layout.blocks)


def _spread_further(limits: GpuLimits, first: Plan, rows: int, heads: int) -> list[Plan]:
    """Width 128 on a cluster of 4, which by the model is too close to one block to call."""
    layout = ClusterLayout(first.layout.precision, 128, octets=1, features=1, blocks=4)
    rows_per_job = _spread(rows, heads, limits.multiprocessors * 7 // 8 // layout.blocks)
    if first.layout.width != 128 or first.layout.blocks > 1 or not _has_clusters(limits):
        return []
    return [_on_cluster(layout, rows_per_job, rows, heads)] * (rows_per_job <= _CLUSTER_SEATS)


def _with_eight_seats(
    limits: GpuLimits, four: Plan, rows: int, heads: int, teams: int
) -> list[Plan]:
    """`four`, whose clusters need several waves, and a plan with fewer; the faster comes first."""
    waves = ceil_div(heads * ceil_div(rows, 8), teams)
    rows_per_job = min(8, _spread(rows, heads, waves * teams))
    layout = ClusterLayout(four.layout.precision, four.layout.width, 1, 2, four.layout.blocks)
    if rows_per_job <= _CLUSTER_SEATS or not kernels.holds_all_weights(layout, limits):
        return [four]
    eight = _on_cluster(layout, rows_per_job, rows, heads)
    wins = waves * _EIGHT_SEATS_COST < ceil_div(four.jobs, teams)
    return [eight, four] if wins else [four, eight]


def _on_cluster(layout: ClusterLayout, rows_per_job: int, rows: int, heads: int) -> Plan:
    jobs = heads * ceil_div(rows, rows_per_job)
    return Plan(layout, rows_per_job, turns=1, jobs=jobs, teams=jobs)


@functools.cache
def _grids(limits: GpuLimits, precision: Precision, width: int) -> list[GridLayout]:
    """The layouts that keep the weights on chip, with a team whose blocks can all run at once."""
    if not limits.cooperative:
        return []
    padded = width + -width % _WIDTH_UNIT
    # Block features and seats. With more values for each thread, the sweeps would spill.
    shapes = [
        (16, 8),
        (16, 16),
        (32, 8),
        *[(32, 16), (64, 8)] * (precision not in (torch.float32, TF32)),
    ]
    # TF32 has fewer registers for weights. It takes what fp16 takes, and leaves a few tiles in L2.
    held = torch.float16 if precision == TF32 else precision
    layouts = [GridLayout(held, padded, *shape) for shape in shapes]
    return [
        replace(layout, precision=precision)
        for layout in layouts
        if layout.blocks <= limits.multiprocessors and kernels.holds_all_weights(layout, limits)
    ]


def _on_grid(limits: GpuLimits, layout: GridLayout, rows: int, heads: int) -> Plan:
    teams = limits.multiprocessors // layout.blocks
    # Turns gain little in fp32, or where half of a block's threads have no row.
    gains = (
        layout.precision != torch.float32 and layout.block_features * layout.seats >= layout.threads
    )
    most_rows = layout.seats * (_MOST_TURNS if gains else 1)
    waves = ceil_div(heads * ceil_div(rows, most_rows), teams)
    rows_per_job = min(most_rows, _spread(rows, heads, waves * teams))
    turns = ceil_div(rows_per_job, layout.seats)
    rows_per_turn = ceil_div(rows_per_job, turns)
    jobs = heads * ceil_div(rows, turns * rows_per_turn)
    layout, ring = replace(layout, takes_turns=turns > 1), _RING_WITH_TURNS if turns > 1 else _RING
    return Plan(layout, rows_per_turn, turns, jobs, min(teams, jobs), ring)


def _has_clusters(limits: GpuLimits) -> bool:
    return isinstance(limits.arch, int) and limits.arch >= 90
