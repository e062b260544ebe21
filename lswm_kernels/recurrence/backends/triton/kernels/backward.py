"""The backward sweep."""

from typing import NamedTuple

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import cell, products, tiles
from lswm_kernels.recurrence.backends.triton.kernels.cell import unless_held
from lswm_kernels.recurrence.backends.triton.kernels.products import multiply, share
from lswm_kernels.recurrence.backends.triton.kernels.tiles import Sequence

# Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
_SIZES = ["dy_row", "dy_step", "dx_row", "dx_step", "saved_row", "saved_step"]
_SIZES += ["control_row", "control_step", "tape_length", "batch", "steps", "heads", "width"]
_ADDRESSES = ["dy", "dx", "control", "first_state", "last_dstate", "first_dstate"]


# The first plane of each part of the tape; see `backends.tape`.
_DELTAS, _OPERANDS = tl.constexpr(0), tl.constexpr(6)


class Tape(NamedTuple):
    address: tl.tensor  # null if the call wants no gradients of the parameters
    heads: tl.tensor
    length: tl.tensor
    steps: tl.tensor


class Stacks(NamedTuple):
    """What the steps saved."""

    saved: Sequence
    first: Sequence  # the first state, as if a step -1 had saved it


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_ADDRESSES)
def lswm_backward(
    dy, dy_row: tl.int64, dy_step: tl.int64,
    dx, dx_row: tl.int64, dx_step: tl.int64,
    saved, saved_row: tl.int64, saved_step: tl.int64,
    control, control_row: tl.int64, control_step: tl.int64,
    tape, tape_length: tl.int64,
    weight, first_state, first_stack, last_dstate, first_dstate, grad_clip, exchange, counters,
    batch: tl.int64, steps: tl.int64, heads: tl.int64, width: tl.int32,
    TILING: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    """`weight` holds the transposed matrices, and `first_stack` is room for one step of `saved`.

    The width and the strides of dy and dx count `tiles.unit`s, and those of `saved` eights.
    """
    # With resident weights a step is short, and its inputs are requested a step early. Otherwise
    # each stage loads only the fields that it needs, so that large tiles fit in registers.
    EARLY: tl.constexpr = TILING.resident
    DTYPE: tl.constexpr = saved.dtype.element_ty
    width *= tiles.unit(PLAIN)
    last, size = steps - 1, heads * width
    dys, dxs = Sequence(dy, dy_row, dy_step), Sequence(dx, dx_row, dx_step)
    stacks = Stacks(Sequence(saved, saved_row, saved_step), Sequence(first_stack, size, 0))
    actions = Sequence(control, control_row, control_step)
    planes = Tape(tape, heads, tape_length, steps)
    team = tiles.Team(*tiles.find_team(width, TILING), exchange, counters)
    first_job, jobs, teams = tiles.share_of_jobs(team, batch, heads, TILING)
    zero = tl.full((TILING.features, TILING.rows), 0.0, tl.float32)
    # Hoisting out of this loop would only hold registers through the inner one.
    for job in tl.range(first_job, jobs, teams, disable_licm=True):
        place = tiles.find_place(team, job, batch, width, TILING)
        own = tiles.tile_at(place, job, TILING)
        matrices = products.prepare(weight, own, TILING)
        _save_first(stacks, tiles.load_state(first_state, own, size), own, DTYPE)
        carried = tiles.load_state(last_dstate, own, size)
        if EARLY:
            now = tiles.unpack(_load(stacks, last, own, tiles.C, 8), carried.h)
            next_stack = _load(stacks, last - 1, own, tiles.C, 8)
            next_dy = tiles.load_step(dys, last, own, PLAIN)
        if not PLAIN:
            next_action = tiles.load_action(actions, last, own)

        # One stage, so that no load of the exchange buffer is moved up a step. In a held row,
        # each carried gradient rides along in the tile that replaces it in the other rows.
        for done in tl.range(steps, num_stages=1, disable_licm=not TILING.hoists):
            t, action, runs = last - done, None, None
            if not PLAIN:
                action, runs = next_action, next_action != cell.HOLD

            tile = tiles.tile_at(place, 4 * t, TILING)
            if EARLY:
                stored_c, q, k, v, u, af, ai, ao = now
                now = tiles.unpack(next_stack, carried.h)
                earlier = now[:4]
            else:
                next_dy = tiles.load_step(dys, t, tile, PLAIN)
                stored_c, q = tiles.unpack(_load(stacks, t, tile, tiles.C, 2), carried.h)
                (ao,) = tiles.unpack(_load(stacks, t, tile, tiles.AO, 1), carried.h)
            dh, c = carried.h + next_dy.to(tl.float32), tiles.restored_cell(stored_c, DTYPE)
            eo, eq, dc = cell.hidden_backward(dh, carried.c, carried.q, ao, c, q)
            eq, dc = unless_held(runs, eq, carried.q), unless_held(runs, dc, carried.c)
            _record(planes, _DELTAS + products.WO, t, tile, runs, (eo,), EARLY)
            _record(planes, _OPERANDS + 4, t, tile, runs, (stored_c,), EARLY)
            (to_o,) = share(team, tile, products.WO, (eo,), TILING)
            ro = multiply(matrices, tile, products.WO, to_o, zero, TILING)

            tile = tiles.tile_at(place, 4 * t + 1, TILING)
            if not EARLY:
                k, v = tiles.unpack(_load(stacks, t, tile, tiles.K, 2), dc)
                (af,) = tiles.unpack(_load(stacks, t, tile, tiles.AF, 1), dc)
                (ai,) = tiles.unpack(_load(stacks, t, tile, tiles.AI, 1), dc)
                (earlier_c,) = tiles.unpack(_load(stacks, t - 1, tile, tiles.C, 1), dc)
                earlier = earlier_c, zero, zero, zero
            c_before = _before(earlier, action, DTYPE).c
            # Triton would make dc the accumulator of a plain sum. Tensor cores truncate theirs,
            # and over thousands of steps that would wear the gradient away.
            ef, ei, ek, ev, passed = cell.cell_backward(
                tl.fma(ro, 1.0, dc), carried.k, carried.v, c_before, af, ai, k, v
            )
            dc = unless_held(runs, passed, dc)
            ek, ev = unless_held(runs, ek, carried.k), unless_held(runs, ev, carried.v)
            _record(planes, _DELTAS + products.WF, t, tile, runs, (ef, ei, eq, ek), EARLY)
            _record(planes, _DELTAS + products.WV, t, tile, runs, (ev,), EARLY)
            to_f, to_i, to_q, to_k, to_v = share(
                team, tile, products.WF, (ef, ei, eq, ek, ev), TILING
            )
            rf = multiply(matrices, tile, products.WF, to_f, zero, TILING)
            ru = unless_held(
                runs, multiply(matrices, tile, products.WI, to_i, rf, TILING), carried.h
            )
            rq = unless_held(runs, multiply(matrices, tile, products.WQ, to_q, zero, TILING), eq)
            rk = unless_held(runs, multiply(matrices, tile, products.WK, to_k, zero, TILING), ek)

            # The last product covers the latency of these loads.
            tile, next_t = tiles.tile_at(place, 4 * t + 2, TILING), tl.maximum(t - 1, 0)
            if EARLY:
                next_stack = _load(stacks, next_t - 1, tile, tiles.C, 8)
                next_dy = tiles.load_step(dys, next_t, tile, PLAIN)
            else:
                u_stack = _load(stacks, t, tile, tiles.U, 1)
                earlier_stack = _load(stacks, t - 1, tile, tiles.C, 4)
            if not PLAIN:
                next_action = tiles.load_action(actions, next_t, tile)
            rv = unless_held(runs, multiply(matrices, tile, products.WV, to_v, zero, TILING), ev)

            tile = tiles.tile_at(place, 4 * t + 3, TILING)
            if not EARLY:
                (u,) = tiles.unpack(u_stack, rv)
                earlier = tiles.unpack(earlier_stack, rv)
            before = _before(earlier, action, DTYPE)
            carried = cell.operands_backward(dc, ru, rq, rk, rv, u, before)
            dx_t = unless_held(runs, carried.h, 0.0)
            if not PLAIN:
                carried = _handed_back(carried, cell.State(ru, dc, rq, rk, rv), action, grad_clip)
            tiles.store_step(dxs, t, tile, dx_t, PLAIN)
            _record(planes, _OPERANDS, t, tile, runs, cell.operands(u, before), EARLY)

        tiles.store_state(first_dstate, tiles.tile_at(place, job + steps, TILING), size, carried)


@triton.jit
def _save_first(stacks, state, tile, DTYPE: tl.constexpr):
    """Then step 0 needs no code or registers of its own."""
    fields = tiles.stored_cell(state.c, DTYPE), state.q, state.k, state.v
    tiles.store_saved(stacks.first, 0, tile, fields)
    tl.debug_barrier()  # other threads load them


@triton.jit
def _load(stacks, t, tile, FIRST: tl.constexpr, FIELDS: tl.constexpr):
    """Neighbouring fields of step t. Of step -1, only the state's mean anything."""
    saved, first = stacks
    address = _either(t < 0, first.address, saved.address + t * saved.step_stride * 8)
    step = Sequence(address, tl.where(t < 0, first.row_stride, saved.row_stride), 0)
    return tiles.load_saved(step, 0, tile, FIRST, FIELDS)


@triton.jit
def _either(condition, first, second):
    """Of two aligned addresses. For AMD, Triton 3.6 crashes on a choice between pointers."""
    if tl.target_info.is_hip():
        chosen = tl.where(condition, first.to(tl.int64), second.to(tl.int64))
        return tl.multiple_of(chosen.to(first.dtype), 16)
    else:
        return tl.where(condition, first, second)


@triton.jit
def _before(earlier, action, DTYPE: tl.constexpr):
    """The state that a step started from, given what the one before saved. Its h is never read."""
    stored_c, q, k, v = earlier
    c = tiles.restored_cell(stored_c, DTYPE)
    state = cell.State(c, c, q, k, v)
    return state if action is None else cell.restarted(state, action)


@triton.jit
def _handed_back(gradients, held, action, grad_clip):
    fields = ()
    for j in tl.static_range(5):
        field = tl.where(action == cell.RESET, 0.0, cell.clamped(gradients[j], grad_clip))
        fields += (unless_held(action != cell.HOLD, field, held[j]),)
    return cell.State(*fields)


@triton.jit
def _record(tape, FIRST: tl.constexpr, t, tile, runs, fields, STACKED: tl.constexpr):
    """Planes of the tape, from FIRST. A stack saves barriers, but its addresses take registers."""
    if tiles.given(tape.address):
        width = tl.cdiv(tile.width, 8) * 8
        plane = tape.heads * tape.length * width
        corner = tape.address + (FIRST * plane + (tile.head * tape.length + t) * width)
        at = corner + (tile.rows * (tape.steps * width) + tile.features)
        real = tile.real_rows & (tile.features < width)
        kept = [field if runs is None else tl.where(runs, field, 0.0) for field in fields]
        if STACKED and len(fields) > 1:
            tiles.store_stack(at[:, :, None] + tl.arange(0, len(fields)) * plane, kept, real)
        else:
            for j in tl.static_range(len(fields)):
                tl.store(at + j * plane, kept[j], real)
