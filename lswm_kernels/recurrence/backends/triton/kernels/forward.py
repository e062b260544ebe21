"""The forward sweep."""

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import cell, products, tiles
from lswm_kernels.recurrence.backends.triton.kernels.cell import unless_held
from lswm_kernels.recurrence.backends.triton.kernels.products import multiply, share
from lswm_kernels.recurrence.backends.triton.kernels.tiles import Sequence

# Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
_SIZES = ["x_row", "x_step", "y_row", "y_step", "saved_row", "saved_step"]
_SIZES += ["control_row", "control_step", "batch", "steps", "heads", "width"]
_ADDRESSES = ["x", "y", "control", "bias", "first_state", "last_state"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_ADDRESSES)
def lswm_forward(
    x, x_row: tl.int64, x_step: tl.int64,
    y, y_row: tl.int64, y_step: tl.int64,
    saved, saved_row: tl.int64, saved_step: tl.int64,
    control, control_row: tl.int64, control_step: tl.int64,
    weight, bias, first_state, last_state, exchange, counters,
    batch: tl.int64, steps: tl.int64, heads: tl.int64, width: tl.int32,
    TILING: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    """The width and the strides of x and y count `tiles.unit`s, and those of `saved` eights."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    SCALE: tl.constexpr = tiles.cell_operand_scale(DTYPE)
    width *= tiles.unit(PLAIN)
    xs, ys = Sequence(x, x_row, x_step), Sequence(y, y_row, y_step)
    stacks = Sequence(saved, saved_row, saved_step)
    actions = Sequence(control, control_row, control_step)
    team = tiles.Team(*tiles.find_team(width, TILING), exchange, counters)
    first_job, jobs, teams = tiles.share_of_jobs(team, batch, heads, TILING)
    # Hoisting out of this loop would only hold registers through the inner one.
    for job in tl.range(first_job, jobs, teams, disable_licm=True):
        place = tiles.find_place(team, job, batch, width, TILING)
        own = tiles.tile_at(place, job, TILING)
        matrices = products.prepare(weight, own, TILING)
        bf, bi, bq, bk, bv, bo = _load_biases(bias, own, TILING)
        bo *= 1 / SCALE
        state = tiles.load_state(first_state, own, heads * width)
        next_x = tiles.load_step(xs, 0, own, PLAIN)
        if not PLAIN:
            next_action = tiles.load_action(actions, 0, own)

        # One stage, so that no load of the exchange buffer is moved up a step.
        for t in tl.range(steps, num_stages=1, disable_licm=not TILING.hoists):
            tile, next_t = tiles.tile_at(place, 3 * t, TILING), tl.minimum(t + 1, steps - 1)
            x_t, before, runs = next_x.to(tl.float32), state, None
            if TILING.resident:  # a step is short, so its input is requested a whole step early
                next_x = tiles.load_step(xs, next_t, tile, PLAIN)
            if not PLAIN:
                runs = next_action != cell.HOLD
                x_t, before = tl.where(runs, x_t, 0.0), cell.restarted(state, next_action)
                next_action = tiles.load_action(actions, next_t, tile)

            u = cell.mixed_input(x_t, before)
            # The gates come last, because q, k and v take the registers of the fields they replace.
            operands = cell.operands(u, before)[1:] + (u,)
            to_q, to_k, to_v, to_gates = share(team, tile, products.WF, operands, TILING)
            q = unless_held(runs, multiply(matrices, tile, products.WQ, to_q, bq, TILING), before.q)
            k = unless_held(runs, multiply(matrices, tile, products.WK, to_k, bk, TILING), before.k)
            v = unless_held(runs, multiply(matrices, tile, products.WV, to_v, bv, TILING), before.v)
            af = multiply(matrices, tile, products.WF, to_gates, bf, TILING)
            ai = multiply(matrices, tile, products.WI, to_gates, bi, TILING)
            c = unless_held(runs, cell.next_cell(before.c, af, ai, k, v), before.c)

            tile = tiles.tile_at(place, 3 * t + 1, TILING)
            if tiles.flushes_denormals(DTYPE):
                # Only large values are scaled. The rest take a second product, and the slot that
                # the first phase leaves free.
                small = tl.where(tl.abs(c) < SCALE, c, 0.0)
                parts = small, (c - small) * (1 / SCALE)
                small_to_o, to_o = share(team, tile, products.WV, parts, TILING)
            else:
                (to_o,) = share(team, tile, products.WO, (c * (1 / SCALE),), TILING)
            if not TILING.resident:
                next_x = tiles.load_step(xs, next_t, tile, PLAIN)
            ao = multiply(matrices, tile, products.WO, to_o, bo, TILING) * SCALE
            if tiles.flushes_denormals(DTYPE):
                ao = multiply(matrices, tile, products.WO, small_to_o, ao, TILING)
            h = unless_held(runs, cell.next_hidden(ao, c, q), before.h)
            state = cell.State(h, c, q, k, v)

            tile = tiles.tile_at(place, 3 * t + 2, TILING)
            tiles.store_step(ys, t, tile, unless_held(runs, h, 0.0), PLAIN)
            if tiles.given(saved):
                fields = tiles.stored_cell(state.c, DTYPE), q, k, v, u, af, ai, ao
                tiles.store_saved(stacks, t, tile, fields)

        own = tiles.tile_at(place, job + steps, TILING)
        tiles.store_state(last_state, own, heads * width, state)


@triton.jit
def _load_biases(bias, tile, TILING: tl.constexpr):
    at, real = bias + tile.head * 6 * tile.width + tile.features, tile.features < tile.width
    columns = [tl.load(at + m * tile.width, real, 0.0) for m in (0, 1, 2, 3, 4, 5)]
    return [tl.broadcast_to(column, TILING.features, TILING.rows) for column in columns]
