"""The recurrence as a loop of PyTorch operations, for any device and width.

It saves what the GPU kernels save, so it can take over either sweep from them. In float64 it is
also what their self-test compares with. All arithmetic is in the state's dtype.
"""

import torch
from torch import Tensor
from torch.nn.functional import softsign

from lswm_kernels._core.tensors import without_autocast
from lswm_kernels.recurrence import reference
from lswm_kernels.recurrence.backends.contract import SAVED_FIELDS, Backward, Forward, Gradients
from lswm_kernels.recurrence.reference import DEFAULT_STATE, Control, gate, linear

_STRETCH = 32  # steps whose terms of the parameters' gradients go through one product


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    """A step costs about the same up to here, since launching its operations takes the time."""
    return max(1, 2**15 // (heads * width))


def forward(call: Forward) -> Tensor:
    weight, bias = _parameters(call)
    weights, biases, state = weight.unbind(1), bias.unbind(1), call.state.unbind(1)
    with without_autocast(call.x):
        for t in range(call.sizes.steps):
            control = None if call.control is None else call.control[:, t]
            x, before = call.x[:, t].to(call.state.dtype), state
            y, state = reference.controlled_step(x, control, before, weights, biases)
            if call.y is not None:
                call.y[:, t] = y
            if call.saved is None:
                continue
            h, c = before[:2]
            if control is not None:
                x = x.masked_fill(control[:, None] == Control.HOLD.value, 0)
                h, c = (f.masked_fill(control[:, None] == Control.RESET.value, 0) for f in (h, c))
            u = x + h + softsign(c)
            gates = [linear(a, weights[m], biases[m]) for m, a in ((0, u), (1, u), (5, state[1]))]
            fields = encoded_cell(state[1], call.saved.dtype), *state[2:], u, *gates
            fields_of(call.saved[:, t]).copy_(torch.stack(fields, 1))
    return torch.stack(state, 1)


def backward(call: Backward) -> Gradients:
    (weight, bias), (_, steps, heads, width) = _parameters(call), call.sizes
    dweight, dbias, carried = torch.zeros_like(weight), torch.zeros_like(bias), call.dstate
    deltas, operands = [], []
    with without_autocast(call.saved):
        for t in reversed(range(steps)):
            carried, delta, operand = _step_back(call, t, weight, carried)
            if not call.parameter_gradients:
                continue
            deltas.append(delta.unflatten(2, (heads, width)))
            operands.append(operand.unflatten(2, (heads, width)))
            if t % _STRETCH == 0:
                # As [H · 6, steps · B, d].
                left, right = (
                    torch.cat(x).permute(2, 1, 0, 3).flatten(0, 1) for x in (deltas, operands)
                )
                dweight.flatten(0, 1).baddbmm_(left.mT, right)
                dbias += left.sum(1).view_as(bias)
                deltas, operands = [], []
    if not call.parameter_gradients:
        return Gradients(carried)
    return Gradients(carried, dweight.view_as(call.weight), dbias.view_as(call.bias))


def _step_back(
    call: Backward, t: int, weight: Tensor, carried: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills dx at step t. Returns the earlier state's gradient, and the deltas and operands.

    The last two are [B, 6, D], and 0 in a row that holds.
    """
    heads, width = weight.shape[0], weight.shape[-1]

    def through(matrix: int, delta: Tensor) -> Tensor:
        by_head = delta.unflatten(1, (heads, width)).transpose(0, 1)
        return torch.bmm(by_head, weight[:, matrix]).transpose(0, 1).flatten(1)

    c, q, k, v, u, af, ai, ao = decoded(fields_of(call.saved[:, t])).to(weight.dtype).unbind(1)
    before = saved_state(call.saved[:, t - 1], heads, width) if t else call.state[:, 1:]
    previous = before.to(weight.dtype).unbind(1)
    if call.control is not None:
        control = call.control[:, t, None]
        resets, holds = control == Control.RESET.value, control == Control.HOLD.value
        defaults = zip(previous, DEFAULT_STATE[1:], strict=True)
        previous = tuple(field.masked_fill(resets, default) for field, default in defaults)
    c0, q0, k0, v0 = previous

    dh, dc, dq, dk, dv = carried.unbind(1)
    dh = dh if call.dy is None else dh + call.dy[:, t]
    dread = dh * gate(ao) * _slope(c * q)
    do = dh * softsign(c * q) * _slope(ao) / 2
    dc = dc + dread * q + through(5, do)
    df, di = dc * c0 * _slope(af) / 2, dc * k * v * _slope(ai) / 2
    dq, dk, dv = dq + dread * c, dk + dc * gate(ai) * v, dv + dc * gate(ai) * k
    rq, rk, rv = through(2, dq), through(3, dk), through(4, dv)
    sq, sk, sv = softsign(q0), softsign(k0), softsign(v0)
    du = through(0, df) + through(1, di) + rq * sq + rk * sk + rv * sv
    dc0 = dc * gate(af) + du * _slope(c0)
    dqkv0 = rq * u * _slope(q0), rk * u * _slope(k0), rv * u * _slope(v0)

    earlier = torch.stack([du, dc0, *dqkv0], 1).clamp_(-call.clip_limit, call.clip_limit)
    deltas = torch.stack([df, di, dq, dk, dv, do], 1)
    operands = torch.stack([u, u, u * sq, u * sk, u * sv, c], 1)
    if call.control is not None:
        earlier = torch.where(holds[..., None], carried, earlier.masked_fill_(resets[..., None], 0))
        du = du.masked_fill(holds, 0)
        deltas, operands = (x.masked_fill_(holds[..., None], 0) for x in (deltas, operands))
    if call.dx is not None:
        call.dx[:, t] = du
    return earlier, deltas, operands


def _slope(a: Tensor) -> Tensor:
    """Of the softsign."""
    return (1 + a.abs()) ** -2


def _parameters(call: Forward | Backward) -> tuple[Tensor, Tensor]:
    """[H, 6, d, d] and [H, 6, d], in the state's dtype."""
    _, _, heads, width = call.sizes
    weight = call.weight.to(call.state.dtype).view(heads, 6, width, width)
    return weight, call.bias.view(heads, 6, width)


def saved_state(saved: Tensor, heads: int, width: int) -> Tensor:
    return decoded(fields_of(saved)[..., :4, :])


def fields_of(saved: Tensor) -> Tensor:
    """[..., S] -> a view [..., 8, D] of c, q, k, v, u, af, ai and ao, as the GPU kernels lay them.

    In float16 the first is c's signed square root, since c can pass 65,504; see record.cuh.
    """
    return saved.unflatten(-1, (-1, SAVED_FIELDS)).mT


def decoded(fields: Tensor) -> Tensor:
    """Saved fields [..., n, D], of which c is the first, as the values that they stand for."""
    if fields.dtype == torch.float16:
        fields = fields.float()
        fields[..., 0, :] *= fields[..., 0, :].abs()
    return fields


def encoded_cell(c: Tensor, dtype: torch.dtype) -> Tensor:
    return c.abs().sqrt_().copysign_(c) if dtype == torch.float16 else c
