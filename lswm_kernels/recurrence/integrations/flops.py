"""What `FlopCounterMode` counts for the recurrence's ops: the six matrix products of each step.

Elementwise work is left out, as torch leaves it out everywhere, and padding counts like any step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from lswm_kernels.recurrence import ops  # noqa: F401 - defines the ops

Shape = Sequence[int]


def _one_pass(sequence: Shape, weight: Shape, state: Shape) -> int:
    return 2 * 6 * sequence[0] * sequence[1] * state[2] * weight[-1]


@register_flop_formula(torch.ops.lswm_kernels.lswm)
def _forward(
    x: Shape, weight: Shape, bias: Shape, state: Shape, *rest: Any, **keywords: Any
) -> int:
    return _one_pass(x, weight, state)


@register_flop_formula(torch.ops.lswm_kernels.lswm_backward)
def _backward(kept: Shape, weight: Shape, state: Shape, *rest: Any, **keywords: Any) -> int:
    """One pass carries the gradient back. The weights' gradients and recomputing each add one."""
    x, parameter_gradients, recomputing = rest[1], rest[9], any(rest[10:11])
    return (1 + parameter_gradients + recomputing) * _one_pass(x or kept, weight, state)
