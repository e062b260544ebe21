"""Specialises the kernels for a layout, and decides where its weights live."""

import functools
from typing import NamedTuple

import torch

from lswm_kernels.recurrence.backends.contract import SAVED_FIELDS
from lswm_kernels.recurrence.backends.cuda.layouts import TF32, Defines, GridLayout, Layout
from lswm_kernels.runtime.cuda import ELEMENTS, Kernel
from lswm_kernels.runtime.devices import GpuLimits

TILE_BYTES = 16  # per thread
CORNER, STAGE = 64, 32  # the features and steps that a block of gradients.cu takes at once
_FEWEST_LOADS, _MOST_LOADS = 4, 8  # in flight; four hide most of L2's latency
_SLACK = 2  # tiles' worth of registers, without which a grid's loop is apt to spill
_SOURCES = "cuda/recurrence"


class Storage(NamedTuple):
    """How a sweep spends an SM's registers and shared memory."""

    register_tiles: int
    shared_tiles: int
    lookahead: int  # steps by which inputs are fetched early
    loads_in_flight: int  # of a grid's operands
    shared_bytes: int


@functools.cache
def storage(layout: Layout, limits: GpuLimits, backward: bool, options: bool) -> Storage:
    """The roomiest choice that keeps all tiles on chip, or else the one that keeps the most."""
    if isinstance(layout, GridLayout):
        # A grid's turn is longer than a trip to DRAM, so one of lookahead is enough. Its operands
        # need registers to arrive in, as many for each load in flight as a tile takes.
        choices = [(1, reserve) for reserve in range(_MOST_LOADS + _SLACK, _FEWEST_LOADS - 1, -1)]
    else:
        choices = [(lookahead, 0) for lookahead in (4, 2, 1)]
    for lookahead, reserve in choices:
        spare = (255 - layout.working_registers(backward, options)) // 4 - reserve
        in_registers, tile_bytes = min(layout.tiles, spare), layout.threads * TILE_BYTES
        buffers = layout.team_bytes(backward) + _ring_bytes(layout, backward, lookahead)
        shared = min(layout.tiles - in_registers, (limits.shared_memory - buffers) // tile_bytes)
        loads = max(_FEWEST_LOADS, reserve - _SLACK)
        chosen = Storage(in_registers, shared, lookahead, loads, buffers + shared * tile_bytes)
        if in_registers > 0 and in_registers + shared == layout.tiles:
            break
    return chosen


def holds_all_weights(layout: Layout, limits: GpuLimits) -> bool:
    """Even in the sweep that needs the most room: a backward, on a cluster with every option."""
    room = storage(layout, limits, backward=True, options=not layout.cooperative)
    return room.register_tiles > 0 and room.register_tiles + room.shared_tiles == layout.tiles


def fuses_gradients(layout: Layout) -> bool:
    """Whether gradients.cu sums the parameters' gradients.

    For wider heads and for fp32, cuBLAS is faster. In fp16, c's scale must be found first.
    """
    return layout.dtype == torch.bfloat16 and layout.width <= 256


@functools.cache
def pack(layout: Layout, weight_dtype: torch.dtype) -> Kernel:
    defines = (*_defines(layout), *layout.tile_defines, ("WEIGHT", ELEMENTS[weight_dtype]))
    return Kernel(f"{_SOURCES}/{layout.folder}/pack.cu", "lswm_pack", defines, layout.pack_shape[1])


@functools.cache
def sweep(
    layout: Layout,
    limits: GpuLimits,
    *,
    backward: bool,
    controlled: bool,
    clipped: bool = False,
    reverses: bool = False,
) -> Kernel:
    if layout.cooperative and (controlled or clipped or reverses):
        controlled, clipped, reverses = True, backward, True  # an unused one costs a grid little
    room = storage(layout, limits, backward, controlled or clipped or reverses)
    defines = (
        *_defines(layout),
        *layout.tile_defines,
        ("FEATURES", layout.features),
        ("SEATS", layout.seats),
        ("BLOCKS_PER_SM", layout.blocks_per_sm),
        ("REGISTER_TILES", room.register_tiles),
        ("SHARED_TILES", room.shared_tiles),
        ("LOOKAHEAD", room.lookahead),
        ("LOADS_IN_FLIGHT", room.loads_in_flight),
        ("TAKES_TURNS", layout.takes_turns),
        ("BACKWARD", backward),
        ("CONTROLLED", controlled),
        ("CLIPPED", clipped),
        ("REVERSES", reverses),
        ("TAPES_OPERANDS", not fuses_gradients(layout)),
    )
    name = "backward" if backward else "forward"
    return Kernel(
        f"{_SOURCES}/{name}.cu",
        f"lswm_{name}",
        defines,
        layout.threads,
        room.shared_bytes,
        cluster=1 if layout.cooperative else layout.blocks,
        cooperative=layout.cooperative,
    )


@functools.cache
def gradients(corners: int) -> Kernel:
    """For heads of up to `corners` times CORNER features."""
    defines = ("ELEMENT", ELEMENTS[torch.bfloat16]), ("WIDTH", corners * CORNER), ("TF32", False)
    planes = 2 * 6 + 5
    shared_bytes = planes * STAGE * (CORNER + 8) * 2
    return Kernel(f"{_SOURCES}/gradients.cu", "lswm_gradients", defines, 256, shared_bytes)


@functools.cache
def inputs(x: torch.dtype, operands: torch.dtype) -> Kernel:
    defines = ("ELEMENT", ELEMENTS[operands]), ("WIDTH", 0), ("TF32", False), ("INPUT", ELEMENTS[x])
    return Kernel(f"{_SOURCES}/inputs.cu", "lswm_inputs", defines, 256)


def _defines(layout: Layout) -> Defines:
    return (
        ("ELEMENT", ELEMENTS[layout.dtype]),
        ("WIDTH", layout.width),
        ("TF32", layout.precision == TF32),
    )


def _ring_bytes(layout: Layout, backward: bool, lookahead: int) -> int:
    """The rings and the gain in the kernel's `Shared`, which asserts that the total is right."""
    own = layout.features * layout.dtype.itemsize
    record_slots = backward * (lookahead + (not layout.cooperative))
    control_and_input, records = 4 + max(own, 4), record_slots * SAVED_FIELDS * own
    return layout.threads * (lookahead * control_and_input + records) + 16
