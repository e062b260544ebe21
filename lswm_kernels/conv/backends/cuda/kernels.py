"""The specialisations of the sources in csrc/cuda/conv: threads, registers and shared memory."""

import functools
from enum import Enum
from typing import NamedTuple

import torch

from lswm_kernels.runtime.cuda import ELEMENTS, Kernel
from lswm_kernels.runtime.devices import GpuLimits

ON_CHIP_LOG_SIZES = range(6, 15)
POINT_BYTES = 8
REGISTER_FILE = 2**16
SYSTEM_SHARED_BYTES = 1024  # taken for each resident block, and left out of a block's limit


class Framing(str, Enum):
    """How a row lies in a transform: see window.cuh."""

    HALF = "kHalf"
    PADDED = "kPadded"
    DOCUMENT = "kDocument"
    WHOLE = "kWhole"
    SLIDING = "kSliding"
    CIRCULAR = "kCircular"


class RowFormat(NamedTuple):
    dtype: torch.dtype
    framing: Framing
    paired: bool = False  # every row is a whole number of aligned pairs
    shared: bool = False  # several channels use each filter
    own_skips: bool = False  # and each of them has its own skip


class Transform(NamedTuple):
    """`Fft` of fft.cuh: the first `levels` levels over 2**log_size complex points."""

    log_size: int
    levels: int

    @property
    def log_points(self) -> int:
        """16 points a thread keep the code and the registers small; 32 save a fourth stage."""
        return 3 if self.log_size == 6 else 4 if self.log_size <= 12 else 5

    @property
    def team_threads(self) -> int:
        return 1 << (self.log_size - self.log_points)

    @property
    def threads(self) -> int:
        return max(self.team_threads, 64)

    @property
    def teams(self) -> int:
        return self.threads // self.team_threads

    @property
    def sums_in_memory(self) -> bool:
        """Whether a spectrum and the backward's running sum would take all of an SM's registers."""
        return 4 << self.log_size >= REGISTER_FILE

    def shared_memory(self, backward: bool, by_planes: bool) -> int:
        size, team = 1 << self.log_size, self.team_threads
        cells = size + 2 * team + team % 16 if self.levels > self.log_points else 0
        parked = size if backward else 0
        return self.teams * POINT_BYTES * (cells // (1 + by_planes) + parked)

    def fits(self, backward: bool, limits: GpuLimits) -> bool:
        return self.shared_memory(backward, by_planes=True) <= limits.shared_memory

    def by_planes(self, backward: bool, limits: GpuLimits) -> bool:
        return self.shared_memory(backward, by_planes=False) > limits.shared_memory

    def resident_blocks(self, backward: bool, limits: GpuLimits) -> int:
        """How many blocks share an SM, which sets the compiler's budget of registers."""
        registers = 128
        if backward and self.log_size != 12:  # there, any more would leave an SM a single block
            registers = 168 if self.log_size < 12 else 256
        shared = self.shared_memory(backward, self.by_planes(backward, limits))
        room = (limits.shared_memory + SYSTEM_SHARED_BYTES) // (shared + SYSTEM_SHARED_BYTES)
        return max(1, min(REGISTER_FILE // (registers * self.threads), room))


@functools.cache
def on_chip(name: str, log_size: int, limits: GpuLimits, rows: RowFormat | None = None) -> Kernel:
    """spectrum, tap_gradients; or, with `rows`, forward or backward."""
    transform, backward = Transform(log_size, log_size), name == "backward"
    # A first stage with fewer levels than its registers could take holds neighbours instead.
    paired = rows is not None and rows.paired and log_size % transform.log_points != 0
    defines = {
        "WIDTH": 1 + paired,
        "SUMS_IN_MEMORY": backward and transform.sums_in_memory,
        "OWN_SKIPS": rows is not None and rows.own_skips,
    }
    return _kernel(name, transform, backward, limits, rows, defines)


@functools.cache
def outer(
    name: str, levels: int, log_piece: int, limits: GpuLimits, rows: RowFormat | None = None
) -> Kernel:
    """split_taps, merge_taps; or, with `rows`, split_rows or merge_rows."""
    defines = {"LEVELS": levels, "LOG_PIECE": log_piece}
    return _kernel(name, tile_transform(levels), False, limits, rows, defines)


def tile_transform(levels: int) -> Transform:
    """An outer pass's tile has a warp's width of columns or more."""
    return Transform(max(11, levels + 5), levels)


def _kernel(
    name: str,
    transform: Transform,
    backward: bool,
    limits: GpuLimits,
    rows: RowFormat | None,
    defines: dict[str, int],
) -> Kernel:
    by_planes = transform.by_planes(backward, limits)
    macros: dict[str, int | str] = {
        "LOG_SIZE": transform.log_size,
        "LOG_POINTS": transform.log_points,
        "BY_PLANES": by_planes,
        "RESIDENT_BLOCKS": transform.resident_blocks(backward, limits),
        **defines,
    }
    if rows is not None:
        macros |= {
            "ELEMENT": ELEMENTS[rows.dtype],
            "FRAMING": rows.framing.value,
            "SHARED": rows.shared,
        }
    return Kernel(
        f"cuda/conv/{name}.cu",
        f"conv_{name}",
        tuple(macros.items()),
        transform.threads,
        transform.shared_memory(backward, by_planes),
    )
