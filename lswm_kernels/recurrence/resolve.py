"""Takes a checked call to the reference or to the op.

`lswm` and `LSWM` both come through here, for a whole sequence and for a single step alike.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._torch_compat import exporting_to_onnx
from lswm_kernels.autocast import autocast_dtype, without_autocast
from lswm_kernels.dispatch import REFERENCE
from lswm_kernels.recurrence import backends, onnx, ops, reference
from lswm_kernels.recurrence.input_scale import scaled_input
from lswm_kernels.recurrence.schedules.recompute import segment_count
from lswm_kernels.recurrence.state import default_state, state_dtype
from lswm_kernels.tensors import cast
from lswm_kernels.validation import check_choice, check_positive, check_tensor


class Options(NamedTuple):
    """What the user asked for. `lswm` documents each."""

    backend: str | None
    parallel: bool | None
    recompute: bool
    grad_clip: float | None

    def checked(self) -> "Options":
        check_choice("backend", self.backend, backends.CHOICES)
        check_choice("parallel", self.parallel, (False, True, None))
        check_choice("recompute", self.recompute, (False, True))
        check_positive("grad_clip", self.grad_clip)
        return self


def run(
    options: Options,
    state: Tensor | None,
    control: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor | None = None,
    output_gain: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns y and the final state. Shapes are those of `recurrence.call`, with any strides."""
    if hasattr(x, "device_mesh") or hasattr(weight, "device_mesh"):
        from lswm_kernels.recurrence.sharding import run_locally

        run_share = partial(run, options, output_gain=output_gain)
        return run_locally(run_share, state, control, x, weight, bias, input_scale)
    autocast = autocast_dtype(x)
    dtype, precise = autocast or x.dtype, state_dtype(x.dtype)
    state = default_state(x) if state is None else cast(state, precise)
    bias = cast(bias, precise)
    if input_scale is not None:
        check_tensor("input_scale", input_scale, (2,), device=x.device)
        input_scale = cast(input_scale, precise).contiguous()
    if output_gain is not None:
        check_tensor("output_gain", output_gain, (), device=x.device)
        output_gain = cast(output_gain, precise)

    if options.backend == REFERENCE or exporting_to_onnx():
        if input_scale is not None:
            x = scaled_input(x, input_scale, weight.shape[-1])
        y, final = _by_reference(x, weight, bias, state, control, options.grad_clip)
        return cast(y if output_gain is None else y * output_gain, dtype), final

    inputs = (x, weight, bias, state)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        segments = segment_count(x) if options.recompute else 0
    else:
        segments = 1  # keeps nothing, yet lets a program that is exported like this train
    schedule = (options.backend, options.parallel, segments, options.grad_clip)
    y, final, _ = ops.recurrence(*inputs, control, *schedule, input_scale, output_gain, autocast)
    return cast(y, dtype), final


def _by_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    grad_clip: float | None,
) -> tuple[Tensor, Tensor]:
    if weight.dim() == 3:
        weight, bias = weight[None], bias[None]
    x, weight = cast(x, state.dtype), cast(weight, state.dtype)
    if exporting_to_onnx():
        return onnx.recurrence(x, weight, bias, state, control)
    with without_autocast(x):
        y, final = reference.recurrence(x, weight, bias, state.unbind(1), control, grad_clip)
        return y, torch.stack(final, 1)
