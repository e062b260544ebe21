"""The CUDA kernels. A call takes the direct sums, or else transforms.

`packed` launches the transforms for documents that the device sorts, and `schedule` all others.
"""

import functools

import torch
from torch import Tensor

from lswm_kernels.conv.backends.contract import Call, Gradients, is_channel_last
from lswm_kernels.conv.backends.cuda import direct, packed, schedule
from lswm_kernels.conv.backends.cuda.arguments import BackwardRows, Gated, Output, Rows, bias_of
from lswm_kernels.conv.backends.cuda.plan import (
    ESTIMATED,
    MAX_LENGTH,
    Choice,
    Problem,
    ranked_plans,
)
from lswm_kernels.runtime import cuda, devices

DIRECT, DOCUMENTS = "direct", "documents"  # the plans that `ranked_plans` does not name
# In instructions for each output, as `Plan.cost` counts them. A document fills about three
# quarters of its transform, and the transforms need a copy of a channel-last u.
_DOCUMENT_COST, _COPY_COST = 150, 56


def unsupported(device: torch.device, dtype: torch.dtype, length: int) -> str | None:
    if reason := cuda.unavailable(device):
        return reason
    if dtype not in cuda.ELEMENTS:
        return f'it computes in fp32, and u is {dtype}; use backend="torch"'
    if length > MAX_LENGTH:
        return f'it takes lengths up to {MAX_LENGTH:,}, and L is {length:,}; use backend="torch"'
    return None


def finds_documents(samples: int, length: int, taps: int) -> bool:
    """Whether the kernels read `resets` themselves, given this many taps in both kernels."""
    return packed.takes(samples, length) or (length <= MAX_LENGTH and taps <= direct.ALWAYS_FITS)


def plans(call: Call, backward: bool) -> dict[str, Choice]:
    u, problem = call.u, schedule.problem_of(call, None, backward)
    facts = u.shape, u.dtype, is_channel_last(u), call.resets is not None
    return _choices(problem, *facts, devices.limits_of(u.device))


@functools.lru_cache(maxsize=4096)
def _choices(
    problem: Problem,
    shape: torch.Size,
    dtype: torch.dtype,
    channel_last: bool,
    has_resets: bool,
    limits: devices.GpuLimits,
) -> dict[str, Choice]:
    costs: dict[str, float] = {DOCUMENTS: _DOCUMENT_COST * shape.numel()}
    if not has_resets:
        costs = {name: plan.cost for name, plan in ranked_plans(problem, limits).items()}
    if (cost := direct.cost(problem, shape, dtype, limits)) is not None:
        costs[DIRECT] = cost - _COPY_COST * shape.numel() * channel_last
        taps = problem.lookbehind + 1 + problem.lookahead
        if has_resets and not packed.takes(shape[0], shape[2]) and taps <= direct.ALWAYS_FITS:
            del costs[DOCUMENTS]  # the host would have to sort them
    return {name: Choice(name) for name in sorted(costs, key=costs.__getitem__)}


def forward(call: Call, y: Tensor, choice: Choice = ESTIMATED) -> None:
    if (choice.name or next(iter(plans(call, backward=False)))) == DIRECT:
        return direct.forward(call, y, choice)
    z = Gated(Rows.of(call.u), Rows.of(call.pre_gate))
    output = Output(Gated(Rows.of(y), Rows.of(call.post_gate)), bias_of(call))
    (packed if _sorts_on_device(call, choice) else schedule).forward(call, z, output, choice)


def backward(call: Call, dy: Tensor, gradients: Gradients, choice: Choice = ESTIMATED) -> None:
    if (choice.name or next(iter(plans(call, backward=True)))) == DIRECT:
        return direct.backward(call, dy, gradients, choice)
    if call.bias is not None and call.activation is None and not gradients.needs_output:
        # The other gradients are those of a call with no bias.
        if gradients.bias is not None:
            g = dy if call.post_gate is None else dy.float() * call.post_gate
            torch.sum(g, (0, 2), dtype=torch.float32, out=gradients.bias)
        call, gradients = call._replace(bias=None), gradients._replace(bias=None)
        if not gradients.needs_g:
            return
    # The transforms write along rows, so a channel-last gradient is written elsewhere and copied.
    staged = {
        name: rows.new_empty(rows.shape)
        for name, rows in zip(Gradients._fields, gradients, strict=True)
        if rows is not None and rows.ndim == 3 and rows.stride(2) != 1
    }
    wanted = gradients._replace(**staged) if staged else gradients
    u, pre_gate, post_gate, dy_rows = map(Rows.of, (*wanted.rows_read(call), dy))
    rows = BackwardRows(
        z=Gated(u, pre_gate),
        g=Gated(dy_rows, post_gate),
        output=Gated(Rows.of(wanted.post_gate), dy_rows),
        du=Gated(Rows.of(wanted.u), pre_gate),
        dpre_gate=Gated(Rows.of(wanted.pre_gate), u),
        bias=bias_of(call),
    )
    (packed if _sorts_on_device(call, choice) else schedule).backward(call, rows, wanted, choice)
    for name, result in staged.items():
        getattr(gradients, name).copy_(result)


def _sorts_on_device(call: Call, choice: Choice) -> bool:
    """A self-test names one of `schedule`'s plans to reach its kernels with short rows."""
    fits = call.resets is not None and packed.takes(*call.resets.shape)
    return fits and choice.name in (None, DOCUMENTS)
