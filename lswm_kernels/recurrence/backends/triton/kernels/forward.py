"""The forward sweep."""

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import cell, products, tiles

# Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
_SIZES = ["x_row", "x_step", "y_row", "y_step", "saved_row", "saved_step"]
_SIZES += ["control_row", "control_step", "batch", "steps", "heads"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["control"])
def lswm_forward(
    x, x_row: tl.int64, x_step: tl.int64,
    y, y_row: tl.int64, y_step: tl.int64,
    saved, saved_row: tl.int64, saved_step: tl.int64,
    control, control_row: tl.int64, control_step: tl.int64,
    weight, bias, first_state, last_state, exchange, counters,
    batch: tl.int64, steps: tl.int64, heads: tl.int64,
    TILING: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """The strides of x and y count ALIGNMENT elements, and those of `saved` eight."""
    SCALE: tl.constexpr = tiles.cell_operand_scale(x.dtype.element_ty)
    team, teams, jobs = tiles.share_of_jobs(batch, heads, TILING)
    # Hoisting out of this loop would only hold registers through the inner one.
    for job in tl.range(team, jobs, teams, disable_licm=True):
        tile = tiles.find_tile(job, batch, TILING)
        matrices = products.prepare(weight, tile, TILING)
        biases = _load_biases(bias, tile, TILING)
        scaled_bias = biases[5] * (1 / SCALE)
        state = tiles.load_state(first_state, tile, heads * TILING.width)

        x_at = x + tile.rows * x_row * ALIGNMENT + tile.columns
        next_x = tl.load(x_at, tile.real, 0.0)
        if control is not None:
            control_at = control + tile.rows * control_row
            next_action = tl.load(control_at, tile.real_rows, 0)
        if y is not None:
            y_at = y + tile.rows * y_row * ALIGNMENT + tile.columns
        if saved is not None:
            saved_at = tiles.saved_addresses(saved, saved_row, tile)

        # One stage, so that no load of the exchange buffer is moved up a step.
        for t in tl.range(steps, num_stages=1, disable_licm=TILING.exchanges):
            # Each input is requested a step early.
            x_t, before, next_t = next_x.to(tl.float32), state, tl.minimum(t + 1, steps - 1)
            next_x = tl.load(x_at + next_t * x_step * ALIGNMENT, tile.real, 0.0)
            if control is not None:
                runs = next_action != cell.HOLD
                x_t, before = tl.where(runs, x_t, 0.0), cell.restarted(state, next_action)
                next_action = tl.load(control_at + next_t * control_step, tile.real_rows, 0)

            u = cell.mixed_input(x_t, before)
            af, ai, q, k, v = products.multiply(
                matrices,
                products.WF,
                cell.operands(u, before),
                biases[:5],
                exchange,
                counters,
                TILING,
            )
            c = cell.next_cell(before.c, af, ai, k, v)
            (ao,) = products.multiply(
                matrices,
                products.WO,
                (c * (1 / SCALE),),
                (scaled_bias,),
                exchange,
                counters,
                TILING,
            )
            ao *= SCALE
            h = cell.next_hidden(ao, c, q)

            state = cell.State(h, c, q, k, v)
            if control is not None:
                h, state = tl.where(runs, h, 0.0), cell.select(runs, state, before)
            if y is not None:
                tl.store(y_at + t * y_step * ALIGNMENT, h, tile.real)
            if saved is not None:
                saved_c = tiles.stored_cell(state.c, x.dtype.element_ty)
                fields = tiles.Saved(saved_c, state.q, state.k, state.v, u, af, ai, ao)
                tiles.store_stack(saved_at + t * saved_step * 8, fields, tile)

        tiles.store_state(last_state, tile, heads * TILING.width, state)


@triton.jit
def _load_biases(bias, tile, TILING: tl.constexpr):
    at, real = bias + tile.head * 6 * TILING.width + tile.features, tile.features < TILING.width
    columns = [tl.load(at + m * TILING.width, real, 0.0) for m in (0, 1, 2, 3, 4, 5)]
    return [tl.broadcast_to(column, TILING.features, TILING.rows) for column in columns]
