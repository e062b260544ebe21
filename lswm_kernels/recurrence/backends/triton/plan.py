"""How a sweep is laid over a GPU: a pure function of the shapes and the device's limits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lswm_kernels.runtime.counts import ceil_div
from lswm_kernels.runtime.devices import GpuLimits

# How products are computed: 16-bit and TF32 on tensor cores, fp32 by plain multiply-adds.
Arithmetic = Literal["16-bit", "tf32", "fp32"]

WIDEST = 2**15  # offsets within one matrix are 32-bit
# Only the tilings that are best for one of these batches are used, so few are ever compiled.
_TYPICAL_BATCHES = (8, 16, 32, 64, 128, 256, 512, 1024, 65536)
# Elements of a tile: the most with resident weights, and the most at all. Larger ones would spill.
_SMALL_TILE, _LARGEST_TILE = 1024, 2048


@dataclass(frozen=True)
class Tiling:
    """What a kernel is specialised on.

    A job is all steps of `rows` rows of one head. It is run by a team of `parts` programs, each of
    which keeps the state of `features` features in its registers.
    """

    width: int
    arithmetic: Arithmetic
    features: int
    rows: int
    depth: int  # how many columns of a matrix one `tl.dot` takes
    warps: int
    stages: int = 1  # how many slices of that depth are in flight, if the weights are streamed

    @property
    def parts(self) -> int:
        return ceil_div(self.width, self.features)

    @property
    def padded_width(self) -> int:
        unit = max(self.features, self.depth)
        return ceil_div(self.width, unit) * unit

    @property
    def resident(self) -> bool:
        """Whether the weights stay in shared memory. If not, every step streams them from L2."""
        return self.depth == self.padded_width

    @property
    def exchanges(self) -> bool:
        """Whether the operands pass through global memory on their way to a product."""
        return self.parts > 1 or not self.resident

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
        derived = self.parts, self.padded_width, self.resident, self.exchanges, self.depth_first
        return repr((self, *derived, self.precision))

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
    teams: int  # each takes every `teams`-th job

    @property
    def programs(self) -> int:
        return self.teams * self.tiling.parts


@functools.lru_cache(maxsize=1024)
def plan(limits: GpuLimits, arithmetic: Arithmetic, batch: int, heads: int, width: int) -> Plan:
    tiling = _fastest(limits, shortlist(limits, arithmetic, heads, width), batch, heads)
    return Plan(tiling, min(_jobs(tiling, batch, heads), _concurrent_teams(limits, tiling)))


def concurrent_rows(limits: GpuLimits, arithmetic: Arithmetic, heads: int, width: int) -> int:
    tiling = shortlist(limits, arithmetic, heads, width)[-1]
    return max(1, _concurrent_teams(limits, tiling) // heads) * tiling.rows


@functools.cache
def shortlist(
    limits: GpuLimits, arithmetic: Arithmetic, heads: int, width: int
) -> tuple[Tiling, ...]:
    """Every tiling that some batch can get, from the smallest batch up; empty if none fits."""
    fitting = tuple(
        tiling
        for tiling in _candidates(limits, arithmetic, width)
        if tiling.shared_memory <= limits.shared_memory and tiling.parts <= limits.multiprocessors
    )
    if not fitting or width > WIDEST:
        return ()
    # A head that one program holds on chip needs nothing else, whatever the batch.
    if alone := [tiling for tiling in fitting if not tiling.exchanges]:
        return (alone[0],)
    return tuple(_fastest(limits, fitting, batch, heads) for batch in _TYPICAL_BATCHES)


def _candidates(limits: GpuLimits, arithmetic: Arithmetic, width: int) -> Iterator[Tiling]:
    whole = max(16, 1 << (width - 1).bit_length())
    amd = isinstance(limits.arch, str)
    fewest_rows = 16 if amd else 8  # of one matrix instruction, whose other side is 16 features
    for features in (f for f in (512, 256, 128, 64, 32, 16) if f <= whole):
        for rows in (r for r in (8, 16, 32, 64) if fewest_rows <= r <= _LARGEST_TILE // features):
            if _may_race(limits, arithmetic, features, rows):
                continue
            warps = min(8, features * rows // (16 * fewest_rows))
            if features < whole and arithmetic != "fp32":
                warps = max(4, warps)  # the rest would repeat the products, but help to load
            # Deeper products, or more bytes for a thread to load at once, run out of registers.
            small, fp32 = features * rows <= _SMALL_TILE, arithmetic == "fp32"
            tiling = Tiling(width, arithmetic, features, rows, whole, warps)
            if (
                tiling.itemsize == 4
                and not small
                and features * limits.multiprocessors >= 2 * width
            ):
                continue  # in 32 bits a large tile spills, so a head takes one only if it must
            # With resident weights and more rows, Triton has its warps repeat work, and spills.
            if small and rows == fewest_rows and whole <= (64 if fp32 else 512):
                yield tiling
            slice_bytes = (96 if small else 48) * 32 * warps
            deepest = min(slice_bytes // (features + rows) // tiling.itemsize, whole // 2)
            deepest = min(deepest, 32 if small else 16) if fp32 else deepest
            for depth in (d for d in (128, 64, 32, 16) if d <= max(16, deepest) and d < whole):
                for stages in (2, 1) if amd else (6, 4, 2, 1):
                    yield replace(tiling, depth=depth, stages=stages)


def _may_race(limits: GpuLimits, arithmetic: Arithmetic, features: int, rows: int) -> bool:
    """Whether Triton 3.6 and 3.7 would use Blackwell's tensor memory, where they omit barriers.

    See issues 9871 and 10590 of triton-lang/triton: a recurrence of products goes wrong at random.
    """
    has_tensor_memory = limits.arch in range(100, 120)
    return has_tensor_memory and arithmetic != "fp32" and features >= 64 and rows >= 16


def _jobs(tiling: Tiling, batch: int, heads: int) -> int:
    return heads * ceil_div(batch, tiling.rows)


def _concurrent_teams(limits: GpuLimits, tiling: Tiling) -> int:
    if tiling.parts > 1:
        # Programs that wait for each other must all be resident. One to a multiprocessor always is.
        return limits.multiprocessors // tiling.parts
    neighbours = min(8 // tiling.warps, limits.shared_memory // tiling.shared_memory)
    return limits.multiprocessors * neighbours


def _fastest(limits: GpuLimits, tilings: tuple[Tiling, ...], batch: int, heads: int) -> Tiling:
    return min(tilings, key=lambda tiling: _cycles(limits, tiling, batch, heads))


# Rough figures for one multiprocessor, from data sheets and compiled code, not from measurement.
# They only rank tilings.
_L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 32, 10
_MULTIPLY_ADDS_PER_CYCLE = {"16-bit": 512, "tf32": 256, "fp32": 64}  # as shared memory feeds them
_SLICE_CYCLES, _LOAD_CYCLES, _BARRIER_CYCLES = 60, 700, 2500


def _cycles(limits: GpuLimits, tiling: Tiling, batch: int, heads: int) -> float:
    """An estimate for one step of the whole batch."""
    tile, size = tiling.features * tiling.rows, tiling.padded_width
    jobs, teams = _jobs(tiling, batch, heads), _concurrent_teams(limits, tiling)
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
        weights = min(heads, teams) * 6 * size**2 * tiling.itemsize
        if weights > limits.l2_cache:
            step = math.hypot(step, weights / (_DRAM_BYTES_PER_CYCLE * limits.multiprocessors))
    barrier = _BARRIER_CYCLES + 10 * tiling.parts if tiling.parts > 1 else 0
    step += 2 * (_LOAD_CYCLES + barrier)
    return ceil_div(jobs, teams) * step
