"""The arithmetic of one step between its matrix products, on fp32 tiles.

It mirrors csrc/common/cell.h, name for name.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from lswm_kernels.recurrence.reference import Control

RUN = tl.constexpr(int(Control.RUN))
RESET = tl.constexpr(int(Control.RESET))
HOLD = tl.constexpr(int(Control.HOLD))


class State(NamedTuple):
    """The state, or the gradient by it."""

    h: tl.tensor
    c: tl.tensor
    q: tl.tensor
    k: tl.tensor
    v: tl.tensor


@triton.jit
def damping(a):
    return libdevice.fast_dividef(1.0, 1.0 + tl.abs(a))  # one instruction, within one ulp


@triton.jit
def softsign(a):
    return a * damping(a)


@triton.jit
def softsign_and_slope(a):
    r = damping(a)
    return a * r, r * r


@triton.jit
def gate_and_slope(a):
    # By its distance from 0 or 1: a forget gate near 1 is applied thousands of times, and this
    # form keeps the reciprocal's error out of it.
    r = damping(a)
    distance = 0.5 * r
    return tl.where(a < 0.0, distance, 1.0 - distance), distance * r


@triton.jit
def gate(a):
    return gate_and_slope(a)[0]


@triton.jit
def select(condition, a, b):
    return State(
        tl.where(condition, a.h, b.h),
        tl.where(condition, a.c, b.c),
        tl.where(condition, a.q, b.q),
        tl.where(condition, a.k, b.k),
        tl.where(condition, a.v, b.v),
    )


@triton.jit
def unless_held(runs, value, held):
    """`runs` is None in the plain kernel, where every row does."""
    return value if runs is None else pinned(tl.where(runs, value, held))


@triton.jit
def pinned(tile):
    """The same tile, computed by this point, through an empty instruction that cannot be moved.

    LLVM would put the work off until its first use, and keep its inputs in registers until then.
    """
    return tl.inline_asm_elementwise("", _in_place(), [tile], tl.float32, is_pure=False, pack=1)


@triton.constexpr_function
def _in_place():
    return "=r,0" if tl.target_info.is_cuda() else "=v,0"


@triton.jit
def restarted(state, action):
    return select(action == RESET, State(0.0, 0.0, 1.0, 1.0, 1.0), state)


# Forward, in the order of a step.


@triton.jit
def mixed_input(x, before):
    return x + before.h + softsign(before.c)


@triton.jit
def operands(u, before):
    """What the first matrix phase multiplies: u by Wf and Wi, the others by Wq, Wk and Wv."""
    return u, u * softsign(before.q), u * softsign(before.k), u * softsign(before.v)


@triton.jit
def next_cell(c_before, af, ai, k, v):
    return gate(af) * c_before + gate(ai) * k * v


@triton.jit
def next_hidden(ao, c, q):
    return gate(ao) * softsign(c * q)


# Backward, in the order of a step.


@triton.jit
def hidden_backward(dh, dc, dq, ao, c, q):
    """Through h. Returns eo, eq, and dc without its term Woᵀ eo."""
    o, o_slope = gate_and_slope(ao)
    z, z_slope = softsign_and_slope(c * q)
    dz = dh * o * z_slope
    return dh * z * o_slope, dq + dz * c, dc + dz * q


@triton.jit
def cell_backward(dc, dk, dv, c_before, af, ai, k, v):
    """Through c. Returns ef, ei, ek, ev, and the share of dc that passes the forget gate."""
    f, f_slope = gate_and_slope(af)
    i, i_slope = gate_and_slope(ai)
    admitted = dc * i
    ef, ei = dc * c_before * f_slope, dc * k * v * i_slope
    return ef, ei, dk + admitted * v, dv + admitted * k, dc * f


@triton.jit
def operands_backward(dc, ru, rq, rk, rv, u, before):
    """Through the operands, given Wfᵀ ef + Wiᵀ ei, Wqᵀ eq, Wkᵀ ek and Wvᵀ ev. Its h is dx too."""
    q, q_slope = softsign_and_slope(before.q)
    k, k_slope = softsign_and_slope(before.k)
    v, v_slope = softsign_and_slope(before.v)
    du = ru + rq * q + rk * k + rv * v
    dc += du * softsign_and_slope(before.c)[1]
    return State(du, dc, rq * u * q_slope, rk * u * k_slope, rv * u * v_slope)


@triton.jit
def clamped(a, limit):
    # Comparisons, because min and max would swallow a NaN.
    return tl.where(a > limit, limit, tl.where(a < -limit, -limit, a))
