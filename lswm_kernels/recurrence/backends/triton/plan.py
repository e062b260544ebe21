"""How a sweep is laid over a GPU: a pure function of the shapes and the device's limits."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lswm_kernels.runtime import ceil_div
from lswm_kernels.runtime.devices import GpuLimits

# How products are computed: 16-bit and TF32 on tensor cores, fp32 by plain multiply-adds.
Arithmetic = Literal["16-bit", "tf32", "fp32"]

WIDEST = 2**15  # offsets within one matrix are 32-bit
# Only the tilings that are best for one of these batches are used, so few are ever compiled.
_TYPICAL_BATCHES = (8, 16, 32, 64, 128, 256, 512, 1024, 65536)
# Elements of a tile: the most with resident weights, and the most of any shape.
_SMALL_TILE, _LARGE_TILE = 1024, 2048


@dataclass(frozen=True)
class Tiling:
    """What a kernel is specialised on. The width is left out, so that there are few kernels.

    A job is all steps of `rows` rows of one head. It is run by a team of programs, each of which
    keeps the state of `features` features in its registers.
    """

    arithmetic: Arithmetic
    features: int
    rows: int
    warps: int
    split: bool  # whether a team has more than one program
    resident: bool  # whether the weights stay in shared memory; if not, every step streams them
    depth: int  # how many columns of a matrix one `tl.dot` takes
    stages: int = 1  # how many slices of that depth are in flight, if the weights are streamed

    def parts(self, width: int) -> int:
        """The programs of a team."""
        return ceil_div(width, self.features)

    def padded(self, width: int) -> int:
        unit = max(self.features, self.depth)
        return ceil_div(width, unit) * unit

    @property
    def name(self) -> str:
        return f"{'resident' if self.resident else 'streamed'}{self.features}x{self.rows}"

    @property
    def exchanges(self) -> bool:
        """Whether the operands pass through global memory on their way to a product."""
        return self.split or not self.resident

    @property
    def hoists(self) -> bool:
        """Whether there are registers to spare for what is the same at every step."""
        return not self.exchanges and self.arithmetic == "16-bit"

    @property
    def depth_first(self) -> bool:
        """Whether the summed axis is the contiguous one in memory, as tensor cores want it.

        For multiply-adds Triton does not swizzle shared memory, and in that order all the reads of
        a warp would fall into the same banks.
        """
        return self.arithmetic != "fp32"

    @property
    def precision(self) -> str:
        return "tf32" if self.arithmetic == "tf32" else "ieee"

    @property
    def cache_key(self) -> str:
        """For Triton's disk cache, which would not notice a change to the properties above."""
        return repr((self, self.exchanges, self.hoists, self.depth_first, self.precision))

    @property
    def itemsize(self) -> int:
        return 2 if self.arithmetic == "16-bit" else 4

    @property
    def shared_memory(self) -> int:
        """An upper bound in bytes, to which the compile tests hold Triton."""
        matrix, operands = self.features * self.depth, 5 * self.rows * self.depth
        saved = 8 * self.features * self.rows  # changes its layout while no product is under way
        if self.resident:
            elements = 6 * matrix + max(operands, saved)
        else:
            elements = max(self.stages * (matrix + self.rows * self.depth), saved)
        return elements * self.itemsize + 2048


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    parts: int  # the programs of a team
    teams: int  # each takes every `teams`-th job

    @property
    def programs(self) -> int:
        return self.teams * self.parts


@functools.lru_cache(maxsize=1024)
def plan(limits: GpuLimits, arithmetic: Arithmetic, batch: int, heads: int, width: int) -> Plan:
    """The estimate's choice."""
    tiling = _fastest(limits, shortlist(limits, arithmetic, heads, width), batch, heads, width)
    return _with_tiling(limits, tiling, batch, heads, width)


@functools.lru_cache(maxsize=1024)
def ranked_plans(
    limits: GpuLimits, arithmetic: Arithmetic, batch: int, heads: int, width: int
) -> dict[str, Plan]:
    """By name: the estimate's choice, and then the others in the order of their estimates."""
    shape, first = (batch, heads, width), plan(limits, arithmetic, batch, heads, width).tiling
    tilings = sorted(
        candidates(limits, arithmetic, width), key=lambda t: _cycles(limits, t, *shape)
    )
    return {tiling.name: _with_tiling(limits, tiling, *shape) for tiling in (first, *tilings)}


def _with_tiling(limits: GpuLimits, tiling: Tiling, batch: int, heads: int, width: int) -> Plan:
    teams = min(_jobs(tiling, batch, heads), _concurrent_teams(limits, tiling, width))
    return Plan(tiling, tiling.parts(width), teams)


def concurrent_rows(limits: GpuLimits, arithmetic: Arithmetic, heads: int, width: int) -> int:
    tiling = shortlist(limits, arithmetic, heads, width)[-1]
    return max(1, _concurrent_teams(limits, tiling, width) // heads) * tiling.rows


@functools.cache
def shortlist(
    limits: GpuLimits, arithmetic: Arithmetic, heads: int, width: int
) -> tuple[Tiling, ...]:
    """Every tiling that some batch can get, from the smallest batch up; empty if none fits."""
    if not (tilings := candidates(limits, arithmetic, width)):
        return ()
    return tuple(_fastest(limits, tilings, batch, heads, width) for batch in _TYPICAL_BATCHES)


def candidates(limits: GpuLimits, arithmetic: Arithmetic, width: int) -> tuple[Tiling, ...]:
    """Every tiling that a head of this width can get, whatever the batch and the other heads."""
    if width > WIDEST:
        return ()
    whole = max(16, 1 << (width - 1).bit_length())
    tilings = [
        tiling
        for tiling in _tilings(limits, arithmetic, whole)
        if tiling.parts(width) <= _largest_team(limits)
        and not _needlessly_large(limits, tiling, width)
    ]
    # A head that one program holds on chip needs nothing else, whatever the batch.
    return tuple([tiling for tiling in tilings if not tiling.exchanges] or tilings)


@functools.cache
def _tilings(limits: GpuLimits, arithmetic: Arithmetic, whole: int) -> tuple[Tiling, ...]:
    """For the widths that round up to `whole`: each tile, once resident and once streamed."""
    tilings: list[Tiling] = []
    for tile in _tiles(limits, arithmetic, whole):
        # With resident weights and more rows, Triton has its warps repeat work, and spills.
        few_rows = tile.rows == _fewest_rows(limits) and tile.features * tile.rows <= _SMALL_TILE
        shallow = whole <= (64 if arithmetic == "fp32" else 512)
        if few_rows and shallow and tile.shared_memory <= limits.shared_memory:
            # With two warps, the backward of this one spills.
            cramped = (arithmetic, tile.features, tile.rows) == ("fp32", 32, 8)
            tilings.append(replace(tile, warps=4) if cramped else tile)
        fitting = [t for t in _pipelines(limits, tile) if t.shared_memory <= limits.shared_memory]
        if fitting:
            tilings.append(min(fitting, key=lambda t: _step_cycles(limits, t, 1, whole)))
    return tuple(tilings)


def _tiles(limits: GpuLimits, arithmetic: Arithmetic, whole: int) -> Iterator[Tiling]:
    """Each shape of tile, with resident weights."""
    fewest_rows = _fewest_rows(limits)
    for features in (f for f in (512, 256, 128, 64, 32, 16) if f <= whole):
        for rows in (r for r in (8, 16, 32, 64) if r >= fewest_rows):
            fits = _fits_registers(limits, arithmetic, features, rows)
            if not fits or _may_race(limits, arithmetic, features, rows):
                continue
            warps, split = min(8, features * rows // (16 * fewest_rows)), features < whole
            if split and arithmetic != "fp32":
                warps = max(4, warps)  # the rest would repeat the products, but help to load
            yield Tiling(arithmetic, features, rows, warps, split, resident=True, depth=whole)


def _pipelines(limits: GpuLimits, tile: Tiling) -> Iterator[Tiling]:
    """The ways to stream the weights for a tile."""
    # Deeper products, or more bytes for a thread to load at once, run out of registers.
    small = tile.features * tile.rows <= _SMALL_TILE
    slice_bytes = (96 if small else 64) * 32 * tile.warps
    deepest = min(slice_bytes // (tile.features + tile.rows) // tile.itemsize, tile.depth)
    if tile.arithmetic == "fp32":
        deepest = min(deepest, 32 if small else 16)
    for depth in (d for d in (128, 64, 32, 16) if d <= max(16, deepest)):
        for stages in (2, 1) if isinstance(limits.arch, str) else (6, 4, 2, 1):
            yield replace(tile, resident=False, depth=depth, stages=stages)


def _largest_team(limits: GpuLimits) -> int:
    """Programs that wait for each other need a cooperative launch."""
    return limits.multiprocessors if limits.cooperative else 1


def _fewest_rows(limits: GpuLimits) -> int:
    """Of one matrix instruction, whose other side is 16 features."""
    return 16 if isinstance(limits.arch, str) else 8


def _fits_registers(limits: GpuLimits, arithmetic: Arithmetic, features: int, rows: int) -> bool:
    # Hopper's tensor cores read both operands from shared memory, which leaves room for 64 by 64.
    largest = (limits.arch, arithmetic, features, rows) == (90, "16-bit", 64, 64)
    return largest or features * rows <= _LARGE_TILE


def _needlessly_large(limits: GpuLimits, tiling: Tiling, width: int) -> bool:
    """In 32 bits a large tile is short of registers, so a head takes one only if it must."""
    large = tiling.itemsize == 4 and tiling.features * tiling.rows > _SMALL_TILE
    return large and tiling.features * _largest_team(limits) >= 2 * width


def _may_race(limits: GpuLimits, arithmetic: Arithmetic, features: int, rows: int) -> bool:
    """Whether Triton 3.6 and 3.7 would use Blackwell's tensor memory, where they omit barriers.

    See issues 9871 and 10590 of triton-lang/triton: a recurrence of products goes wrong at random.
    """
    has_tensor_memory = limits.arch in range(100, 120)
    return has_tensor_memory and arithmetic != "fp32" and features >= 64 and rows >= 16


def _jobs(tiling: Tiling, batch: int, heads: int) -> int:
    return heads * ceil_div(batch, tiling.rows)


def _concurrent_teams(limits: GpuLimits, tiling: Tiling, width: int) -> int:
    if tiling.split:
        # Programs that wait for each other must all be resident. One to a multiprocessor always is.
        return limits.multiprocessors // tiling.parts(width)
    neighbours = min(8 // tiling.warps, limits.shared_memory // tiling.shared_memory)
    return limits.multiprocessors * neighbours


def _fastest(
    limits: GpuLimits, tilings: Iterable[Tiling], batch: int, heads: int, width: int
) -> Tiling:
    return min(tilings, key=lambda tiling: _cycles(limits, tiling, batch, heads, width))


# Rough figures for one multiprocessor, from data sheets and compiled code, not from measurement.
# They only rank tilings.
_L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 32, 10
_MULTIPLY_ADDS_PER_CYCLE = {"16-bit": 512, "tf32": 256, "fp32": 64}  # as shared memory feeds them
_SLICE_CYCLES, _LOAD_CYCLES, _BARRIER_CYCLES = 60, 700, 2500


def _cycles(limits: GpuLimits, tiling: Tiling, batch: int, heads: int, width: int) -> float:
    """An estimate for one step of the whole batch."""
    jobs, teams = _jobs(tiling, batch, heads), _concurrent_teams(limits, tiling, width)
    return ceil_div(jobs, teams) * _step_cycles(limits, tiling, min(heads, teams), width)


def _step_cycles(limits: GpuLimits, tiling: Tiling, running_heads: int, width: int) -> float:
    """For one step of one job."""
    tile, size = tiling.features * tiling.rows, tiling.padded(width)
    cell = tile * (1.5 if tiling.resident else 3)
    # A tile of under four warps' worth leaves part of the multiprocessor idle.
    products = 6 * size * max(tile, 512) / _MULTIPLY_ADDS_PER_CYCLE[tiling.arithmetic]
    vectors = 5 * tiling.rows if tiling.resident else 6 * (tiling.rows + tiling.features)
    loads = vectors * size * tiling.itemsize / _L2_BYTES_PER_CYCLE
    if tiling.resident:
        step = cell + loads + products
    else:
        slices = 6 * size // tiling.depth
        products += loads / 4  # what is loaded is written to shared memory too
        overlapped = (slices * _LOAD_CYCLES + loads + products) / ((tiling.stages + 1) / 2)
        step = cell + max(loads, products, overlapped) + slices * _SLICE_CYCLES + 4 * _LOAD_CYCLES
        weights = running_heads * 6 * size**2 * tiling.itemsize
        if weights > limits.l2_cache:
            step = math.hypot(step, weights / (_DRAM_BYTES_PER_CYCLE * limits.multiprocessors))
    barrier = _BARRIER_CYCLES + 10 * tiling.parts(width) if tiling.split else 0
    return step + 2 * (_LOAD_CYCLES + barrier)
