"""The specialisations of the sources in csrc/cuda/conv: threads, registers and shared memory."""

import functools
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import torch

from lswm_kernels.conv.backends.contract import Call
from lswm_kernels.runtime.cuda import ELEMENTS, Kernel
from lswm_kernels.runtime.devices import GpuLimits

ON_CHIP_LOG_SIZES = range(6, 15)
LOG_PIECE = 12  # in the three-pass form, unless the row is too long for that
POINT_BYTES = 8
REGISTER_FILE = 2**16
SYSTEM_SHARED_BYTES = 1024  # taken for each resident block, and left out of a block's limit


class Framing(str, Enum):
    """How a row lies in a transform: see window.cuh."""

    HALF = "kHalf"
    PADDED = "kPadded"
    DOCUMENT = "kDocument"
    HALVES = "kHalves"
    WHOLE = "kWhole"
    SLIDING = "kSliding"
    CIRCULAR = "kCircular"


class Activation(str, Enum):
    """See activation.cuh."""

    NONE = "kNone"
    IDENTITY = "kIdentity"
    SILU = "kSilu"
    GELU = "kGelu"

    @staticmethod
    def of(call: Call) -> "Activation":
        if call.activation is not None:
            return Activation[call.activation.upper()]
        return Activation.NONE if call.bias is None else Activation.IDENTITY


class RowFormat(NamedTuple):
    dtype: torch.dtype
    framing: Framing
    paired: bool = False  # every row is a whole number of aligned pairs
    shared: bool = False  # several channels use each filter
    own_skips: bool = False  # and each of them has its own skip
    activation: Activation = Activation.NONE
    writes_g: bool = False  # the forward kernels do so for the backward: see output.cuh
    wide_g: bool = False  # the backward kernels read that g, which is fp32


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
        return resident_blocks(self.threads, registers, shared, limits)


def resident_blocks(threads: int, registers: int, shared_memory: int, limits: GpuLimits) -> int:
    room = (limits.shared_memory + SYSTEM_SHARED_BYTES) // (shared_memory + SYSTEM_SHARED_BYTES)
    return max(1, min(REGISTER_FILE // (registers * threads), room))


@functools.cache
def on_chip(name: str, log_size: int, limits: GpuLimits, rows: RowFormat | None = None) -> Kernel:
    """A kernel that holds whole transforms, by its file's name. One that moves rows needs them."""
    transform, backward = Transform(log_size, log_size), name.endswith("backward")
    parks = name == "halves" or (backward and transform.fits(backward, limits))
    # A first stage with fewer levels than its registers could take holds neighbours instead.
    paired = rows is not None and rows.paired and log_size % transform.log_points != 0
    defines = _team_defines(transform, rows) | {
        "WIDTH": 1 + paired,
        "SUMS_IN_MEMORY": backward and transform.sums_in_memory,
        "PARKS_IN_MEMORY": backward and not parks,
        "PACKED": name.startswith("packed/"),
    }
    return _kernel(name, transform, parks, limits, rows, defines)


@functools.cache
def outer(
    name: str, levels: int, log_piece: int, limits: GpuLimits, rows: RowFormat | None = None
) -> Kernel:
    """split_taps, merge_taps; or, with `rows`, split_rows or merge_rows."""
    tile = tile_transform(levels)
    return _kernel(name, tile, False, limits, rows, _tile_defines(tile, log_piece))


@functools.cache
def pipeline(levels: int, limits: GpuLimits, rows: RowFormat) -> Kernel:
    """Its tiles take as many threads as its pieces, and at least as much shared memory."""
    tile, piece = tile_transform(levels, LOG_PIECE), Transform(LOG_PIECE, LOG_PIECE)
    defines = _team_defines(piece, rows) | _tile_defines(tile, LOG_PIECE) | {"WIDTH": 1}
    kernel = _kernel("pipeline", max(tile, piece), False, limits, rows, defines)
    return replace(kernel, shared_memory=kernel.shared_memory + 16)  # for the task's number


def tile_transform(levels: int, least_log_size: int = 11) -> Transform:
    """An outer pass's tile has a warp's width of columns or more."""
    return Transform(max(least_log_size, levels + 5), levels)


def _team_defines(transform: Transform, rows: RowFormat | None) -> dict[str, int]:
    return {
        "LOG_SIZE": transform.log_size,
        "LOG_POINTS": transform.log_points,
        "OWN_SKIPS": rows is not None and rows.own_skips,
    }


def _tile_defines(tile: Transform, log_piece: int) -> dict[str, int]:
    return {
        "TILE_LOG_SIZE": tile.log_size,
        "TILE_LOG_POINTS": tile.log_points,
        "LEVELS": tile.levels,
        "LOG_PIECE": log_piece,
    }


def _kernel(
    name: str,
    transform: Transform,
    parks: bool,
    limits: GpuLimits,
    rows: RowFormat | None,
    defines: dict[str, int],
) -> Kernel:
    """With `parks`, a spectrum waits in shared memory, as in the backward."""
    by_planes = transform.by_planes(parks, limits)
    macros: dict[str, int | str] = {
        "BY_PLANES": by_planes,
        "RESIDENT_BLOCKS": transform.resident_blocks(parks, limits),
        **defines,
    }
    if rows is not None:
        macros |= {
            "ELEMENT": ELEMENTS[rows.dtype],
            "G_ELEMENT": ELEMENTS[torch.float32 if rows.wide_g else rows.dtype],
            "FRAMING": rows.framing.value,
            "SHARED": rows.shared,
            "ACTIVATION": rows.activation.value,
            "WRITES_G": rows.writes_g,
        }
    return specialised(name, macros, transform.threads, transform.shared_memory(parks, by_planes))


def specialised(name: str, macros: dict[str, int | str], threads: int, shared: int = 0) -> Kernel:
    """The kernel in csrc/cuda/conv/`name`.cu."""
    function = "conv_" + name.replace("/", "_")
    return Kernel(f"cuda/conv/{name}.cu", function, tuple(macros.items()), threads, shared)
