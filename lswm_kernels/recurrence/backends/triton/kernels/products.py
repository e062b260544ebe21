"""The matrix products of a step, for every kind of tiling.

A program computes its own features of W @ operand, and for that it needs all the features of the
operand. Unless they are in its registers already, the team passes them through the exchange
buffer, which has a slot for each operand of a step.

The two phases of a step use different slots, and each has one barrier, between its stores and its
loads. So the barrier of one phase also keeps the other's slots from being overwritten while they
are still being read.
"""

import triton
import triton.language as tl

from lswm_kernels.recurrence.backends.triton.kernels import barrier, cell

WF, WI, WQ, WK, WV, WO = map(tl.constexpr, range(6))


@triton.jit
def prepare(weight, tile, TILING: tl.constexpr):
    """What `multiply` needs: this program's parts of the matrices, or the address of all."""
    if TILING.resident:  # Triton keeps a loop-invariant operand of `tl.dot` in shared memory
        matrices = ()
        for m in tl.static_range(6):
            matrices += (_load_matrix(weight, m, tile, 0, TILING),)
            tl.debug_barrier()  # loading all six at once would evict what the time loop needs
        return matrices
    else:
        return weight


@triton.jit
def share(team, tile, FIRST: tl.constexpr, operands, TILING: tl.constexpr):
    """Passes operands to the team, in the slots from FIRST, and returns them for `multiply`."""
    if TILING.exchanges:
        slot = TILING.rows * _padded_width(tile, TILING)
        slots = team.exchange + (team.number * 6 + FIRST + tile.zero).to(tl.int64) * slot
        own = slots + _operand_offsets(tile.features, TILING)
        for j in tl.static_range(len(operands)):
            tl.store(own + j * slot, operands[j])
        barrier.meet(team.counters, team.number, team.parts, barrier.PATIENCE)
        shared = ()
        for j in tl.static_range(len(operands)):
            at = slots + j * slot
            shared += (_load_operand(at, 0, TILING) if TILING.resident else at,)
        return shared
    else:
        return operands


@triton.jit
def multiply(matrices, tile, M: tl.constexpr, operand, total, TILING: tl.constexpr):
    """total + matrix M @ operand."""
    if TILING.resident and TILING.arithmetic == "fp32":
        # Multiply-adds take their factors through registers. Transposed, the matrix is read after
        # the operand's barrier, as it is needed. Pinned, products neither overlap nor share reads.
        product = tl.dot(cell.pinned(operand).T, matrices[M].T, total.T, input_precision="ieee")
        return cell.pinned(product.T)
    elif TILING.resident:
        matrix = matrices[M]
        return tl.dot(matrix, operand.to(matrix.dtype), total, input_precision=TILING.precision)
    else:
        # Each matrix has its own loop. With several products in one, Triton's warps repeat work.
        for start in range(0, _padded_width(tile, TILING), TILING.depth):
            matrix = _load_matrix(matrices, M, tile, start, TILING)
            columns = _load_operand(operand, start, TILING)
            total = tl.dot(matrix, columns, total, input_precision=TILING.precision)
        return total


@triton.jit
def _padded_width(tile, TILING: tl.constexpr):
    UNIT: tl.constexpr = max(TILING.features, TILING.depth)
    return UNIT if TILING.resident else tl.cdiv(tile.width, UNIT) * UNIT


@triton.jit
def _load_operand(slot, start, TILING: tl.constexpr):
    """[depth, rows], from feature `start`. ".cg" reads past L1, which misses others' stores."""
    offsets = _operand_offsets(tl.arange(0, TILING.depth)[:, None], TILING)
    return tl.load(slot + start * TILING.rows + offsets, cache_modifier=".cg")


@triton.jit
def _operand_offsets(features, TILING: tl.constexpr):
    """A slot holds one slice of `depth` features after another, so that no stride is the width."""
    rows = tl.arange(0, TILING.rows)[None, :]
    if TILING.depth_first:
        DEPTH: tl.constexpr = TILING.depth
        return (features // DEPTH * TILING.rows + rows) * DEPTH + features % DEPTH
    else:
        return features * TILING.rows + rows


@triton.jit
def _load_matrix(weight, m, tile, start, TILING: tl.constexpr):
    """[features, depth] of matrix m, from column `start`."""
    size, columns = _padded_width(tile, TILING), tl.arange(0, TILING.depth)[None, :]
    matrix = weight + (tile.head * 6 + m) * (size * size)
    if TILING.depth_first:
        return tl.load(matrix + start + (tile.features * size + columns))
    else:
        return tl.load(matrix + start * size + (columns * size + tile.features))
