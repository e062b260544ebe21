"""Decides how a checked call runs: its backend, its dtypes and its schedule.

`lswm` and `LSWM` both come through here, for a whole sequence and for a single step alike.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lswm_kernels._torch_compat import exporting_to_onnx, needs_dispatcher
from lswm_kernels.autocast import autocast_dtype, without_autocast
from lswm_kernels.dispatch import REFERENCE
from lswm_kernels.recurrence import backends, onnx, ops, reference
from lswm_kernels.recurrence.input_scale import scaled_input
from lswm_kernels.recurrence.schedules.recompute import segment_count
from lswm_kernels.recurrence.state import default_state, state_dtype
from lswm_kernels.tensors import cast
from lswm_kernels.validation import check_choice, check_positive, check_tensor

_BACKENDS = (None, REFERENCE, *backends.NAMES)


class Options(NamedTuple):
    """What the user asked for. `lswm` documents each."""

    backend: str | None
    parallel: bool | None
    recompute: bool
    grad_clip: float | None

    def checked(self) -> "Options":
        check_choice("backend", self.backend, _BACKENDS)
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
    dtype, precise = autocast_dtype(x) or x.dtype, state_dtype(x.dtype)
    width: Any = weight.shape[-1]
    if type(width) is not int or torch.compiler.is_compiling():
        width = guard_scalar(int(width))  # a backend is chosen for one width
    requested = REFERENCE if exporting_to_onnx() else options.backend
    backend = backends.choose(requested, x.device, dtype, width)
    state = default_state(x) if state is None else cast(state, precise)
    bias = cast(bias, precise)
    if input_scale is not None:
        check_tensor("input_scale", input_scale, (2,), device=x.device)
        input_scale = cast(input_scale, precise).contiguous()
    if output_gain is not None:
        check_tensor("output_gain", output_gain, (), device=x.device)
        output_gain = cast(output_gain, precise)

    rest = (weight, bias, state, control)
    if backend in backends.APPLY_SCALES:
        y, final = _by_kernels(backend, options, dtype, x, *rest, input_scale, output_gain)
        return cast(y, dtype), final
    if input_scale is not None:
        x = scaled_input(x, input_scale, width)
    if backend == REFERENCE:
        y, final = _by_reference(x, *rest, options.grad_clip)
    else:
        y, final = _by_kernels(backend, options, dtype, x, *rest, None, None)
    return cast(y if output_gain is None else y * output_gain, dtype), final


def _by_kernels(
    backend: str,
    options: Options,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    control: Tensor | None,
    *scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`dtype` is the call's, and `scales` are its input scale and its output gain."""
    # A backend that takes wider operands gets x as it is, since the op widens it only while in use.
    operand_dtype = backends.operand_dtype(backend, dtype)
    if operand_dtype == dtype:
        x = cast(x, dtype)
    if weight.dtype != operand_dtype:
        weight = cast(weight, state.dtype)

    inputs = (x, weight, bias, state)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        segments = segment_count(x) if options.recompute else 0
    elif needs_dispatcher(inputs):
        segments = 1  # keeps nothing, yet lets a program that is exported like this train
    else:
        return ops.sweep_forward(*inputs, control, backend, options.parallel, *scales)
    schedule = (options.parallel, segments, options.grad_clip)
    y, final, _ = ops.recurrence(*inputs, control, backend, *schedule, *scales)
    return y, final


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
