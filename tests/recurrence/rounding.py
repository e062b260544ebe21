"""What 16 bits must cost: float64, but for rounded matrix operands and saved values."""

import torch
from torch.nn.functional import softsign as ss

from lswm_kernels.recurrence.reference import DEFAULT_STATE, gate


def dss(a):
    return (1 + a.abs()) ** -2


def solve(problem, factor=None, kept=None):
    """The two functions round the factors of a product, and what is stored in a tensor."""
    dtype, p = problem.x.dtype, problem.to(torch.float64)
    rows, steps, features = p.x.shape
    width = p.weight.shape[-1]

    narrow = kept or (lambda a: a.to(dtype).double())
    factor = factor or narrow
    weight, bias = factor(p.weight).reshape(-1, 6, width, width), p.bias.reshape(-1, 6, width)

    def by_head(a):
        return factor(a).view(rows, -1, width)

    def linear(m, a):
        return (torch.einsum("hoi,bhi->bho", weight[:, m], by_head(a)) + bias[:, m]).flatten(1)

    def select(mask, chosen, others):
        return [torch.where(mask, a, b) for a, b in zip(chosen, others, strict=True)]

    default = [p.x.new_full((rows, features), value) for value in DEFAULT_STATE]
    lengths = torch.full((rows,), steps) if p.lengths is None else p.lengths
    resets = torch.zeros(rows, steps, dtype=torch.bool) if p.resets is None else p.resets
    state, y, tape = p.state or default, torch.zeros_like(p.x), []
    for t in range(steps):
        live = t < lengths[:, None]
        before = h, c, q, k, v = select(resets[:, t, None], default, state)
        u = p.x[:, t].where(live, 0) + h + ss(c)
        af, ai = linear(0, u), linear(1, u)
        q, k, v = linear(2, u * ss(q)), linear(3, u * ss(k)), linear(4, u * ss(v))
        c = gate(af) * c + gate(ai) * k * v
        ao = linear(5, c)
        h = gate(ao) * ss(c * q)
        y[:, t] = h.where(live, 0)
        state = select(live, (h, c, q, k, v), state)
        tape.append([narrow(a) for a in (*before[1:], c, q, k, v, u, af, ai, ao)])

    dweight, dbias, dx = torch.zeros_like(weight), torch.zeros_like(bias), torch.zeros_like(p.x)

    def back(m, error, operand, live):
        error = by_head(error.where(live, 0))
        dweight[:, m] += torch.einsum("bho,bhi->hoi", error, by_head(operand))
        dbias[:, m] += error.sum(0)
        return torch.einsum("hoi,bho->bhi", weight[:, m], error).flatten(1)

    zeros = [torch.zeros_like(field) for field in default]
    carried, limit = p.dstate or zeros, p.grad_clip or torch.inf
    for t in reversed(range(steps)):
        live = t < lengths[:, None]
        c0, q0, k0, v0, c, q, k, v, u, af, ai, ao = tape[t]
        dh, dc, dq, dk, dv = carried
        dh = dh if p.dy is None else dh + p.dy[:, t]
        dz = dh * gate(ao) * dss(c * q)
        dc = dc + dz * q + back(5, dh * ss(c * q) * dss(ao) / 2, c, live)
        rq = back(2, dq + dz * c, u * ss(q0), live)
        rk = back(3, dk + dc * gate(ai) * v, u * ss(k0), live)
        rv = back(4, dv + dc * gate(ai) * k, u * ss(v0), live)
        du = back(0, dc * c0 * dss(af) / 2, u, live) + back(1, dc * k * v * dss(ai) / 2, u, live)
        dx[:, t] = du = du + rq * ss(q0) + rk * ss(k0) + rv * ss(v0)
        dc = dc * gate(af) + du * dss(c0)
        earlier = (du, dc, rq * u * dss(q0), rk * u * dss(k0), rv * u * dss(v0))
        earlier = select(resets[:, t, None], zeros, [d.clamp(-limit, limit) for d in earlier])
        carried = select(live, earlier, carried)

    return {
        "y": narrow(y),
        "dx": narrow(dx),
        "dweight": narrow(dweight).view_as(p.weight),
        "dbias": narrow(dbias).view_as(p.bias),
        **dict(zip("hcqkv", state, strict=True)),
        **dict(zip(("dh", "dc", "dq", "dk", "dv"), carried, strict=True)),
    }
