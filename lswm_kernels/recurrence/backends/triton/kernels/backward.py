"""The backward sweep."""

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import cell, products, tiles

# Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
_SIZES = ["dy_row", "dy_step", "dx_row", "dx_step", "saved_row", "saved_step"]
_SIZES += ["control_row", "control_step", "tape_length", "batch", "steps", "heads"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["control"])
def lswm_backward(
    dy, dy_row: tl.int64, dy_step: tl.int64,
    dx, dx_row: tl.int64, dx_step: tl.int64,
    saved, saved_row: tl.int64, saved_step: tl.int64,
    control, control_row: tl.int64, control_step: tl.int64,
    tape, tape_length: tl.int64,
    weight, first_state, last_dstate, first_dstate, grad_clip, exchange, counters,
    batch: tl.int64, steps: tl.int64, heads: tl.int64,
    TILING: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """`weight` holds the transposed matrices.

    The strides of dy and dx count ALIGNMENT elements, and those of `saved` eight.
    """
    # With resident weights a step is short, and its inputs are requested a step early. Otherwise
    # each stage loads what it needs, so that large tiles have their registers for the products.
    EARLY: tl.constexpr = TILING.resident
    DTYPE: tl.constexpr = saved.dtype.element_ty
    team, teams, jobs = tiles.share_of_jobs(batch, heads, TILING)
    zero = tl.full((TILING.features, TILING.rows), 0.0, tl.float32)
    zeros = cell.State(zero, zero, zero, zero, zero)
    last, size, plane = steps - 1, heads * TILING.width, heads * tape_length * TILING.width
    # Hoisting out of this loop would only hold registers through the inner one.
    for job in tl.range(team, jobs, teams, disable_licm=True):
        own = tiles.find_tile(job, batch, TILING)
        matrices = products.prepare(weight, own, TILING)
        carried = tiles.load_state(last_dstate, own, size)
        if EARLY:
            first = tiles.load_state(first_state, own, size)
            now = tiles.unpack(_load_saved(saved, saved_row, saved_step, last, own))
            next_saved = _load_saved(saved, saved_row, saved_step, last - 1, own)
            next_dy = _load_dy(dy, dy_row, dy_step, last, own, ALIGNMENT)
        if control is not None:
            control_at = control + own.rows * control_row
            next_action = tl.load(control_at + last * control_step, own.real_rows, 0)

        # One stage, so that no load of the exchange buffer is moved up a step.
        for done in tl.range(steps, num_stages=1, disable_licm=TILING.exchanges):
            t, tile, action, runs = last - done, own, None, True
            if control is not None:
                action, runs = next_action, next_action != cell.HOLD
            if EARLY:
                # A product's result makes Triton convert the whole stack to the products' layout
                # here. Without one it converts some twenty tiles singly, later.
                earlier = _earlier(next_saved, first, t, carried.h)
            else:
                tile = tiles.afresh(own, 3 * t)
                now = tiles.unpack(_load_saved(saved, saved_row, saved_step, t, tile))
                next_dy = _load_dy(dy, dy_row, dy_step, t, tile, ALIGNMENT)

            dh = carried.h + next_dy.to(tl.float32)
            eo, eq, dc = cell.hidden_backward(dh, carried.c, carried.q, now.ao, now.c, now.q)
            (ro,) = products.multiply(
                matrices, products.WO, (eo,), (zero,), exchange, counters, TILING
            )

            if not EARLY:
                tile = tiles.afresh(own, 3 * t + 1)
                now = tiles.unpack(_load_saved(saved, saved_row, saved_step, t, tile))
                stack = _load_saved(saved, saved_row, saved_step, t - 1, tile)
                earlier = _earlier(stack, _first(first_state, tile, size, t), t, ro)
            # Triton would make dc the accumulator of a plain sum. Tensor cores truncate theirs,
            # and over thousands of steps that would wear the gradient away.
            dc = tl.fma(ro, 1.0, dc)
            ef, ei, ek, ev, dc = cell.cell_backward(
                dc, carried.k, carried.v, _before(earlier, action).c, now.af, now.ai, now.k, now.v
            )
            tape_at = (
                tile.head * tape_length + tile.rows * steps + t
            ) * TILING.width + tile.features
            if tape is not None:
                _record(tape + tape_at, plane, (ef, ei, eq, ek, ev, eo), runs, tile, EARLY)
            rf, ri, rq, rk, rv = products.multiply(
                matrices, products.WF, (ef, ei, eq, ek, ev), zeros[:], exchange, counters, TILING
            )

            next_t = tl.maximum(t - 1, 0)
            if control is not None:
                next_action = tl.load(control_at + next_t * control_step, tile.real_rows, 0)
            if EARLY:  # from here, the stores below cover their latency
                next_saved = _load_saved(saved, saved_row, saved_step, next_t - 1, tile)
                next_dy = _load_dy(dy, dy_row, dy_step, next_t, tile, ALIGNMENT)
            else:
                tile = tiles.afresh(own, 3 * t + 2)
                now = tiles.unpack(_load_saved(saved, saved_row, saved_step, t, tile))
                stack = _load_saved(saved, saved_row, saved_step, t - 1, tile)
                earlier = _earlier(stack, _first(first_state, tile, size, t), t, rf)

            before = _before(earlier, action)
            d = cell.operands_backward(dc, rf + ri, rq, rk, rv, now.u, before)
            dx_t = d.h
            if grad_clip is not None:
                d = cell.State(*[cell.clamped(field, grad_clip) for field in d])
            if control is not None:
                d = cell.select(runs, cell.select(action == cell.RESET, zeros, d), carried)
                dx_t = tl.where(runs, dx_t, 0.0)
            if dx is not None:
                dx_at = dx + (tile.rows * dx_row + t * dx_step) * ALIGNMENT + tile.columns
                tl.store(dx_at, dx_t, tile.real)
            if tape is not None:
                operands = cell.operands(now.u, before) + (tiles.stored_cell(now.c, DTYPE),)
                _record(tape + tape_at + 6 * plane, plane, operands, runs, tile, EARLY)
            carried = d
            if EARLY:
                now = earlier

        tiles.store_state(first_dstate, own, size, carried)


@triton.jit
def _load_saved(saved, row_stride, step_stride, t, tile):
    """Step t's stack. Before step 0 it is step 0's, which is not used."""
    at = tiles.saved_addresses(saved + tl.maximum(t, 0) * step_stride * 8, row_stride, tile)
    stack = tl.load(at, tile.real[:, :, None], 0.0)
    return stack.reshape(at.shape[0], at.shape[1], 2, 2, 2)


@triton.jit
def _load_dy(dy, row_stride, step_stride, t, tile, ALIGNMENT: tl.constexpr):
    if dy is None:
        return tl.zeros(tile.real.shape, tl.float32)
    else:
        at = dy + (tile.rows * row_stride + t * step_stride) * ALIGNMENT + tile.columns
        return tl.load(at, tile.real, 0.0)


@triton.jit
def _first(first_state, tile, size, t):
    """The first state, which only step 0 reads."""
    return tiles.load_state(first_state, tiles.Tile(*tile[:5], tile.real & (t == 0)), size)


@triton.jit
def _earlier(stack, first, t, filler):
    """What the step before t saved. Before step 0 that is the first state, and any filler."""
    c = tiles.stored_cell(first.c, stack.dtype)
    start = tiles.pack((c, first.q, first.k, first.v, filler, filler, filler, filler), stack.dtype)
    return tiles.unpack(tl.where(t > 0, stack, start))


@triton.jit
def _before(earlier, action):
    """The state that a step started from. Its h is never read."""
    state = cell.State(earlier.c, earlier.c, earlier.q, earlier.k, earlier.v)
    return state if action is None else cell.restarted(state, action)


@triton.jit
def _record(at, plane, fields, runs, tile, STACKED: tl.constexpr):
    """Five or six planes of the tape. Stacks save barriers, but their addresses take registers."""
    kept = [tl.where(runs, field, 0.0) for field in fields]
    if STACKED:
        tiles.store_stack(at[:, :, None] + tl.arange(0, 4) * plane, kept[:4], tile)
        tiles.store_stack(at[:, :, None] + tl.arange(4, len(fields)) * plane, kept[4:], tile)
    else:
        for j in tl.static_range(len(fields)):
            tl.store(at + j * plane, kept[j], tile.real)
