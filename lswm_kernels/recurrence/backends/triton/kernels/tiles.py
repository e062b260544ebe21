"""Where a program's tile lies, and how it is read and written.

Tiles are [features, rows], so that a product is W @ tile: the weights are then the operand that
Hopper's tensor cores read straight from shared memory, and eight rows fill the other side.

Between a product and a global access Triton changes a tile's layout, through shared memory and
with two barriers. So tiles that move together are stacked, and pay for that once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels.cell import State


class Tile(NamedTuple):
    head: tl.tensor
    features: tl.tensor  # [features, 1], within the head
    columns: tl.tensor  # [features, 1], within all heads
    rows: tl.tensor  # [1, rows]
    real_rows: tl.tensor  # [1, rows]: not padding
    real: tl.tensor  # [features, rows]


class Saved(NamedTuple):
    """In memory, a feature's eight fields lie side by side: aligned, whatever the width."""

    c: tl.tensor
    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    u: tl.tensor
    af: tl.tensor
    ai: tl.tensor
    ao: tl.tensor


@triton.jit
def team_index(TILING: tl.constexpr):
    return (tl.program_id(0) // TILING.parts).to(tl.int64)


@triton.jit
def share_of_jobs(batch, heads, TILING: tl.constexpr):
    """This team's index, the number of teams and the number of jobs."""
    return team_index(TILING), tl.num_programs(0) // TILING.parts, _row_tiles(batch, TILING) * heads


@triton.jit
def _row_tiles(batch, TILING: tl.constexpr):
    return (batch + (TILING.rows - 1)) // TILING.rows


@triton.jit
def find_tile(job, batch, TILING: tl.constexpr):
    # Neighbouring jobs have the same head, so that they share its weights in L2.
    head, row_tile = job // _row_tiles(batch, TILING), job % _row_tiles(batch, TILING)
    part = tl.program_id(0) % TILING.parts
    features = part * TILING.features + tl.arange(0, TILING.features)[:, None]
    rows = row_tile * TILING.rows + tl.arange(0, TILING.rows)[None, :]
    real_rows = rows < batch
    real = real_rows & (features < TILING.width)
    return Tile(head, features, head * TILING.width + features, rows, real_rows, real)


@triton.jit
def afresh(tile, stage):
    """The same tile, for code that must compute its addresses again and not keep them in registers.

    The grid's second index is zero, but the compilers cannot know that.
    """
    zero = (stage * tl.program_id(1)).to(tl.int32)
    features, columns, rows = tile.features + 8 * zero, tile.columns + 8 * zero, tile.rows + zero
    return Tile(tile.head, features, columns, rows, tile.real_rows, tile.real)


@triton.jit
def load_state(state, tile, size):
    """From [B, 5, size]."""
    at = state + tile.rows * 5 * size + tile.columns
    return State(*[tl.load(at + field * size, tile.real, 0.0) for field in (0, 1, 2, 3, 4)])


@triton.jit
def store_state(state, tile, size, values):
    at = state + tile.rows * 5 * size + tile.columns
    for field in tl.static_range(5):
        tl.store(at + field * size, values[field], tile.real)


@triton.jit
def saved_addresses(saved, row_stride, tile):
    """[features, rows, 8], at step 0."""
    return saved + ((tile.rows * row_stride + tile.columns) * 8)[:, :, None] + tl.arange(0, 8)


@triton.jit
def store_stack(at, fields, tile):
    """To addresses [features, rows, fields]."""
    tl.store(at, pack(fields, at.dtype.element_ty).reshape(at.shape), tile.real[:, :, None])


@triton.jit
def pack(fields, dtype: tl.constexpr):
    """1, 2, 4 or 8 tiles as a stack [features, rows, 2, ..., 2]."""
    if len(fields) == 1:
        return fields[0].to(dtype)
    else:
        return tl.join(pack(fields[0::2], dtype), pack(fields[1::2], dtype))


@triton.jit
def unpack(stack):
    fields = [field.to(tl.float32) for field in _unstack(stack)]
    c = fields[0] * tl.abs(fields[0]) if stack.dtype == tl.float16 else fields[0]
    return Saved(c, *fields[1:])


# c can pass float16's range. csrc/cuda/recurrence/record.cuh explains these two ways round it.


@triton.constexpr_function
def cell_operand_scale(dtype):
    return 1024.0 if dtype == tl.float16 else 1.0


@triton.jit
def stored_cell(c, dtype: tl.constexpr):
    return tl.where(c < 0.0, -1.0, 1.0) * tl.sqrt(tl.abs(c)) if dtype == tl.float16 else c


@triton.jit
def _unstack(stack):
    if len(stack.shape) == 2:
        return (stack,)
    else:
        even, odd = stack.split()
        evens, odds, fields = _unstack(even), _unstack(odd), ()
        for j in tl.static_range(len(evens)):
            fields += (evens[j], odds[j])
        return fields
