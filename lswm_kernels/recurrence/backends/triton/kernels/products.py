"""The matrix products of a step, for every kind of tiling.

A program computes its own features of W @ operand, and for that it needs all the features of the
operand. Unless they are in its registers already, the team passes them through the exchange
buffer, which has a slot for each of the six matrices.

The two phases of a step use different slots, and each has one barrier, between its stores and its
loads. So the barrier of one phase also keeps the other's slots from being overwritten while they
are still being read.
"""

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import barrier, tiles

WF, WO = tl.constexpr(0), tl.constexpr(5)  # the first matrix of each phase


@triton.jit
def prepare(weight, tile, TILING: tl.constexpr):
    """What `multiply` needs to know of a job: its features, and its weights or their address."""
    head = weight + tile.head * 6 * TILING.padded_width * TILING.padded_width
    if TILING.resident:  # Triton keeps a loop-invariant operand of `tl.dot` in shared memory
        loaded = [_load_matrix(head, m, tile.features, 0, TILING) for m in (0, 1, 2, 3, 4, 5)]
        return tile.features, loaded
    else:
        return tile.features, head


@triton.jit
def multiply(
    matrices, FIRST: tl.constexpr, operands, sums, exchange, counters, TILING: tl.constexpr
):
    """sums[j] + matrix FIRST + j @ operands[j], for each j.

    With one operand too few, the first serves two matrices.
    """
    MISSING: tl.constexpr = len(sums) - len(operands)
    SLOT: tl.constexpr = TILING.rows * TILING.padded_width
    features, weights = matrices
    if TILING.exchanges:
        team, rows = tiles.team_index(TILING), tl.arange(0, TILING.rows)[None, :]
        slots = exchange + (team * 6 + FIRST) * SLOT
        own = slots + _offsets(rows, features, TILING.rows, TILING)
        for j in tl.static_range(len(operands)):
            tl.store(own + j * SLOT, operands[j])
        barrier.meet(counters, team, TILING.parts, barrier.PATIENCE)
        if TILING.resident:
            operands = ()
            for j in tl.static_range(len(sums) - MISSING):
                operands += (_load_operand(slots + j * SLOT, 0, TILING),)

    results = ()
    for j in tl.static_range(len(sums)):
        if TILING.resident:
            matrix = weights[FIRST + j]
            operand = operands[j - MISSING if j > 0 else 0].to(matrix.dtype)
            results += (tl.dot(matrix, operand, sums[j], input_precision=TILING.precision),)
        else:
            slot = slots + (j - MISSING if j > 0 else 0) * SLOT
            results += (_streamed(weights, FIRST + j, features, slot, sums[j], TILING),)
    return results


@triton.jit
def _streamed(head, m, features, slot, total, TILING: tl.constexpr):
    """Each matrix has its own loop. With several products in one, Triton's warps repeat work."""
    # The grid's second index is zero. A bound that the compilers knew would have them unroll.
    for start in range(0, TILING.padded_width + tl.program_id(1), TILING.depth):
        matrix = _load_matrix(head, m, features, start, TILING)
        operand = _load_operand(slot, start, TILING)
        total = tl.dot(matrix, operand, total, input_precision=TILING.precision)
    return total


@triton.jit
def _load_operand(slot, start, TILING: tl.constexpr):
    """[depth, rows], from feature `start`. ".cg" reads past L1, which misses others' stores."""
    rows, features = tl.arange(0, TILING.rows)[None, :], tl.arange(0, TILING.depth)[:, None]
    corner = slot + _offsets(0, start, TILING.rows, TILING)
    return tl.load(corner + _offsets(rows, features, TILING.rows, TILING), cache_modifier=".cg")


@triton.jit
def _load_matrix(head, m, features, start, TILING: tl.constexpr):
    """[features, depth] of matrix m, from column `start`."""
    SIZE: tl.constexpr = TILING.padded_width
    corner = head + m * SIZE * SIZE + _offsets(0, start, SIZE, TILING)
    return tl.load(corner + _offsets(features, tl.arange(0, TILING.depth)[None, :], SIZE, TILING))


@triton.jit
def _offsets(across, along, ACROSS: tl.constexpr, TILING: tl.constexpr):
    """Into a matrix that is summed `along` the padded width, and is ACROSS long the other way."""
    if TILING.depth_first:
        return across * TILING.padded_width + along
    else:
        return along * ACROSS + across
