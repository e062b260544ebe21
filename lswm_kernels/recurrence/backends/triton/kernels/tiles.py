"""Where a program's tile lies, and how it is read and written.

Tiles are [features, rows], so that a product is W @ tile: the weights are then the operand that
Hopper's tensor cores read straight from shared memory, and eight rows fill the other side.

Between a product and a global access Triton changes a tile's layout, through shared memory and
with two barriers. So tiles that move together are stacked, and pay for that once. Stacks take the
layout of the kernel's last load or product, so no load may follow a step's last product.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels.cell import RUN, State

GROUP = tl.constexpr(16)  # features, which fill a sector of memory


class Team(NamedTuple):
    number: tl.tensor
    parts: tl.tensor  # how many programs it has
    exchange: tl.tensor | None  # the buffers of all teams
    counters: tl.tensor | None


class Place(NamedTuple):
    """Where a program works during one job."""

    head: tl.tensor
    width: tl.tensor
    first_feature: tl.tensor
    first_row: tl.tensor
    real_rows: tl.tensor  # how many are not padding


class Line(NamedTuple):
    """A tile's elements in a line, for tensors [B, ..., H·d]: GROUP features, then the next row's.

    Triton deals a line out to the threads in order. So a warp touches whole sectors of memory, and
    a thread has few rows, each of which costs it a 64-bit address.
    """

    rows: tl.tensor
    columns: tl.tensor  # within all heads
    real: tl.tensor


class Tile(NamedTuple):
    """The indices of a place's elements."""

    zero: tl.tensor  # what is computed from this belongs to one stage; see `tile_at`
    head: tl.tensor
    width: tl.tensor
    features: tl.tensor  # [features, 1], within the head
    rows: tl.tensor  # [1, rows]
    real_rows: tl.tensor  # [1, rows]: not padding
    line: Line


class Sequence(NamedTuple):
    """A tensor [B, T, ...]. If the call leaves it out, its address is null."""

    address: tl.tensor
    row_stride: tl.tensor
    step_stride: tl.tensor


# What a step saves. A feature's eight fields lie side by side: aligned, whatever the width.
C, Q, K, V, U, AF, AI, AO = map(tl.constexpr, range(8))


@triton.constexpr_function
def unit(plain):
    """The elements that a kernel's width, and its strides of x, y, dy and dx, are counted in."""
    return 8 if plain else 1


@triton.jit
def find_team(width, TILING: tl.constexpr):
    """Its number and its parts."""
    parts = tl.cdiv(width, TILING.features) if TILING.split else 1
    return tl.program_id(0) // parts, parts


@triton.jit
def share_of_jobs(team, batch, heads, TILING: tl.constexpr):
    """The start, the end and the stride of this team's jobs."""
    return team.number, tl.cdiv(batch, TILING.rows) * heads, tl.num_programs(0) // team.parts


@triton.jit
def find_place(team, job, batch, width, TILING: tl.constexpr):
    # Neighbouring jobs have the same head, so that they share its weights in L2.
    row_tiles, part = tl.cdiv(batch, TILING.rows), tl.program_id(0) % team.parts
    first_row = job % row_tiles * TILING.rows
    real_rows = tl.minimum(batch - first_row, TILING.rows).to(tl.int32)
    return Place(job // row_tiles, width, part * TILING.features, first_row, real_rows)


@triton.jit
def tile_at(place, stage, TILING: tl.constexpr):
    """Each `stage` of a sweep computes its own addresses and masks.

    The compilers would compute them once, and keep them in registers through all the products.
    """
    # The grid's second index is zero, but the compilers cannot know that.
    zero = (tl.cast(stage, tl.int32) & tl.program_id(1)) * GROUP
    width, first = place.width + zero, place.first_feature + zero
    features = first + tl.arange(0, TILING.features)[:, None]
    rows, real_rows = _rows(place, tl.arange(0, TILING.rows)[None, :], zero, TILING)

    line = tl.arange(0, TILING.features * TILING.rows)
    line_rows, line_real = _rows(place, line // GROUP % TILING.rows, zero, TILING)
    offsets = line // (GROUP * TILING.rows) * GROUP + line % GROUP
    columns, real = place.head * width + first + offsets, line_real & (offsets < width - first)
    return Tile(zero, place.head, width, features, rows, real_rows, Line(line_rows, columns, real))


@triton.jit
def _rows(place, offsets, zero, TILING: tl.constexpr):
    """Their indices in the batch, and whether they are real."""
    if not TILING.hoists:
        offsets ^= zero  # LLVM would take a sum apart
    return place.first_row + offsets, offsets < place.real_rows


@triton.jit
def _to_line(values):
    """From [features, rows]."""
    return values.reshape(values.shape[0] // GROUP, GROUP, values.shape[1]).permute(0, 2, 1).ravel()


@triton.jit
def _from_line(values, tile):
    FEATURES: tl.constexpr = tile.features.shape[0]
    groups = values.reshape(FEATURES // GROUP, tile.rows.shape[1], GROUP)
    return groups.permute(0, 2, 1).reshape(FEATURES, tile.rows.shape[1])


@triton.jit
def given(address):
    """Whether the call has this tensor."""
    return address.to(tl.int64) != 0


@triton.jit
def load_step(sequence, t, tile, PLAIN: tl.constexpr):
    """Of x or dy. What is left out reads as zeros."""
    at = _addresses(sequence, t, tile, PLAIN)
    return _from_line(tl.load(at, tile.line.real & given(sequence.address), 0.0), tile)


@triton.jit
def store_step(sequence, t, tile, values, PLAIN: tl.constexpr):
    """Of y or dx."""
    if given(sequence.address):
        tl.store(_addresses(sequence, t, tile, PLAIN), _to_line(values), tile.line.real)


@triton.jit
def _addresses(sequence, t, tile, PLAIN: tl.constexpr):
    offsets = tile.line.rows * sequence.row_stride + t * sequence.step_stride
    at = sequence.address + offsets * unit(PLAIN) + tile.line.columns
    return tl.multiple_of(at, 16) if PLAIN else at


@triton.jit
def load_action(control, t, tile):
    """[1, rows]. Without control, every row runs."""
    at = control.address + t * control.step_stride + tile.rows * control.row_stride
    return tl.load(at, tile.real_rows & given(control.address), RUN)


@triton.jit
def load_state(state, tile, size):
    """From [B, 5, size]."""
    at = state + tile.line.rows * 5 * size + tile.line.columns
    fields = [tl.load(at + field * size, tile.line.real, 0.0) for field in (0, 1, 2, 3, 4)]
    return State(*[_from_line(field, tile) for field in fields])


@triton.jit
def store_state(state, tile, size, values):
    at = state + tile.line.rows * 5 * size + tile.line.columns
    for field in tl.static_range(5):
        tl.store(at + field * size, _to_line(values[field]), tile.line.real)


@triton.jit
def load_saved(saved, t, tile, FIRST: tl.constexpr, FIELDS: tl.constexpr):
    """A stack [features, rows, FIELDS] of neighbouring fields."""
    FEATURES: tl.constexpr = tile.features.shape[0]
    ROWS: tl.constexpr = tile.rows.shape[1]
    at = _saved_addresses(saved, t, tile) + tl.arange(FIRST, FIRST + FIELDS)
    stack = tl.load(at, tile.line.real[:, None], 0.0)
    groups = stack.reshape(FEATURES // GROUP, ROWS, GROUP, FIELDS)
    return groups.permute(0, 2, 1, 3).reshape(FEATURES, ROWS, FIELDS)


@triton.jit
def store_saved(saved, t, tile, fields):
    """The first four or all eight fields."""
    at = _saved_addresses(saved, t, tile) + tl.arange(0, len(fields))
    stack = pack(fields, at.dtype.element_ty)
    groups = stack.reshape(stack.shape[0] // GROUP, GROUP, stack.shape[1], len(fields))
    tl.store(at, groups.permute(0, 2, 1, 3).reshape(at.shape), tile.line.real[:, None])


@triton.jit
def _saved_addresses(saved, t, tile):
    offsets = tile.line.rows * saved.row_stride + t * saved.step_stride + tile.line.columns
    return saved.address + (offsets * 8)[:, None]


@triton.jit
def store_stack(at, fields, real):
    """To addresses [features, rows, fields]."""
    tl.store(at, pack(fields, at.dtype.element_ty).reshape(at.shape), real[:, :, None])


@triton.jit
def pack(fields, dtype: tl.constexpr):
    """1, 2, 4 or 8 tiles as a stack [features, rows, 2, ..., 2]."""
    if len(fields) == 1:
        return fields[0].to(dtype)
    else:
        return tl.join(pack(fields[0::2], dtype), pack(fields[1::2], dtype))


@triton.jit
def unpack(stack, product):
    """A stack [features, rows, fields] as fp32 tiles, in the layout of a product's result.

    Triton would keep the layout of the load for as long as it can, and convert many more tiles.
    """
    like = pack([product for _ in (C, Q, K, V, U, AF, AI, AO)[: stack.shape[2]]], stack.dtype)
    always = tl.num_programs(0) > 0  # Triton does not know that, and LLVM does
    fields = _unstack(tl.where(always, stack.reshape(like.shape), like))
    return [field.to(tl.float32) for field in fields]


# c can pass float16's range. csrc/cuda/recurrence/record.cuh explains these two ways round it.


@triton.constexpr_function
def cell_operand_scale(dtype):
    return 1024.0 if dtype == tl.float16 else 1.0


@triton.constexpr_function
def flushes_denormals(dtype):
    """An MI200's matrix units read float16 denormals as zero, and c / 1024 is one below 1/16."""
    return dtype == tl.float16 and tl.target_info.current_target().arch == "gfx90a"


@triton.jit
def stored_cell(c, dtype: tl.constexpr):
    return tl.where(c < 0.0, -1.0, 1.0) * tl.sqrt(tl.abs(c)) if dtype == tl.float16 else c


@triton.jit
def restored_cell(stored, dtype: tl.constexpr):
    return stored * tl.abs(stored) if dtype == tl.float16 else stored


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
