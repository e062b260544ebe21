"""Specialises the kernels for a layout, and decides where its weights live."""

import functools

import torch

from lswm_kernels.recurrence.backends.cuda.plan import Layout
from lswm_kernels.runtime.cuda import ELEMENTS, Kernel
from lswm_kernels.runtime.devices import GpuLimits

TILE_BYTES = 16  # per thread
SAVED_FIELDS = 8  # `Saved` in csrc/common/cell.h. A feature's fields lie side by side.

# Registers that a sweep needs beside its tiles, found by compiling: with fewer, its loop spills.
_WORKING_REGISTERS = {
    # (fp32, octets, features): forward, then backward; without, then with control or clipping
    (False, 1, 1): ((63, 71), (63, 95)),
    (False, 2, 1): ((63, 71), (75, 95)),
    (False, 2, 2): ((79, 95), (95, 127)),
    (True, 1, 1): ((71, 79), (95, 111)),
    (True, 2, 1): ((71, 79), (95, 111)),
    (True, 2, 2): ((111, 127), (135, 151)),
}
# Tiles that stay in L2 need registers to arrive in.
_STREAMING_REGISTERS = 24


@functools.cache
def pack(layout: Layout, weight_dtype: torch.dtype) -> Kernel:
    defines = (*_tile_defines(layout), ("WEIGHT", ELEMENTS[weight_dtype]))
    return Kernel("cuda/recurrence/pack.cu", "lswm_pack", defines, threads=32 * layout.bands)


@functools.cache
def sweep(
    layout: Layout, limits: GpuLimits, *, backward: bool, controlled: bool, clipped: bool = False
) -> Kernel:
    register_tiles = _register_tiles(layout, backward, controlled or clipped)
    other_tiles, tile_bytes = layout.tiles - register_tiles, layout.threads * TILE_BYTES
    # Fetch less far ahead where that makes room for tiles. If they overflow even so, a step is
    # longer than a trip to DRAM.
    for lookahead in (4, 2, 1):
        buffers = _buffer_bytes(layout, backward, lookahead)
        shared_tiles = min(other_tiles, (limits.shared_memory - buffers) // tile_bytes)
        if shared_tiles == other_tiles:
            break
    defines = (
        *_tile_defines(layout),
        ("FEATURES", layout.features),
        ("BLOCKS_PER_SM", layout.blocks_per_sm),
        ("REGISTER_TILES", register_tiles),
        ("SHARED_TILES", shared_tiles),
        ("LOOKAHEAD", lookahead),
        ("BACKWARD", backward),
        ("CONTROLLED", controlled),
        ("CLIPPED", clipped),
    )
    name = "backward" if backward else "forward"
    return Kernel(
        f"cuda/recurrence/{name}.cu",
        f"lswm_{name}",
        defines,
        layout.threads,
        shared_memory=buffers + shared_tiles * tile_bytes,
        cluster=layout.cluster,
    )


def _register_tiles(layout: Layout, backward: bool, options: bool) -> int:
    if layout.tiles <= 24:
        return layout.tiles
    working = _WORKING_REGISTERS[layout.split, layout.octets, layout.features][backward][options]
    if layout.tiles > 48:
        working += _STREAMING_REGISTERS
    return (255 - working) // 4


def _tile_defines(layout: Layout) -> tuple[tuple[str, int | str], ...]:
    return ("ELEMENT", ELEMENTS[layout.dtype]), ("WIDTH", layout.width), ("OCTETS", layout.octets)


def _buffer_bytes(layout: Layout, backward: bool, lookahead: int) -> int:
    """The size of the kernel's `Shared`, which asserts that this is right."""
    own = layout.features * layout.dtype.itemsize
    rings = lookahead * (4 + max(own, 4)) + backward * (lookahead + 1) * SAVED_FIELDS * own
    if layout.split:
        whole, parts = layout.width + 8 * layout.octets, layout.width + 8
        exchanges = (5 + backward) * (4 * layout.rows * (whole + parts) + 16)
    else:
        exchanges = 3 * 16 * layout.width
    mailboxes = 2 * 16
    return layout.threads * rings + exchanges + mailboxes
