"""What a step of a stack of cells takes, and the form of it that runs on any device."""

from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.decoder import without_paused
from lswm_kernels.recurrence.functional import Inputs, Options, run
from lswm_kernels.recurrence.reference import control_of


class Stack(NamedTuple):
    """All contiguous. The weights have the input's dtype, and the rest is in fp32 or fp64."""

    state: Tensor  # [slots, layers, 5, heads · d], without the output gain
    weight: Tensor  # [layers, heads, 6, d, d]
    panels: Tensor  # `as_panels(weight)`
    bias: Tensor  # [layers, heads, 6, d], with the offsets
    # [layers, 4]: the input's gain and limit, then the factors on h and on x in the layer's output
    factors: Tensor


class StackStep(NamedTuple):
    """The kernels' arguments, as in csrc/common/decoder.h."""

    element: int
    slots: int
    layers: int
    heads: int
    width: int
    x: Tensor  # [slots, heads · d], contiguous like y
    active: Tensor | None
    y: Tensor
    state: Tensor
    panels: Tensor
    bias: Tensor
    factors: Tensor


def step(x: Tensor, stack: Stack, active: Tensor | None, backend: str | None) -> Tensor:
    """A sweep of one position. With the "reference" backend, it is the kernels' specification."""
    control = None if active is None else control_of(~active[:, None], None)
    return sweep(without_paused(x, active)[:, None], stack, control, backend)[:, 0].contiguous()


def sweep(
    x: Tensor,
    stack: Stack,
    control: Tensor | None,
    backend: str | None,
    parallel: bool | None = False,
) -> Tensor:
    """Takes x [slots, T, D] through the recurrence's own op, and updates the state."""
    options = Options(backend, parallel, False, None)
    for layer, state in enumerate(stack.state.unbind(1)):
        factors = stack.factors[layer]
        weight, bias = stack.weight[layer], stack.bias[layer]
        y, final = run(Inputs(x, weight, bias, state, control, factors[:2], factors[2]), options)
        state.copy_(final)
        x = torch.addcmul(y, x, factors[3].to(x.dtype)) if layer else y
    return x
