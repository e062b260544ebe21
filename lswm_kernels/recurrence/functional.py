"""`lswm`: argument checks, autocast, and the call into the reference or the op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.checks import check_choice, check_positive, check_tensor
from lswm_kernels._core.compat import exporting_to_onnx
from lswm_kernels._core.dispatch import REFERENCE
from lswm_kernels._core.lengths import checked_lengths, padding_mask
from lswm_kernels._core.tensors import (
    AUTOCAST_DTYPES,
    any_is_sharded,
    autocast_dtype,
    cast,
    without_autocast,
)
from lswm_kernels.recurrence import backends, ops, reference
from lswm_kernels.recurrence.integrations import onnx
from lswm_kernels.recurrence.reference import (
    Control,
    control_of,
    half_in_reverse,
    in_reverse,
    scaled_input,
)
from lswm_kernels.recurrence.schedules.recompute import segment_count
from lswm_kernels.recurrence.state import LSWMState, default_state, stacked, state_dtype, unstacked


class Inputs(NamedTuple):
    """A checked call's tensors before the op, with any strides and floating dtypes."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    state: Tensor | None = None  # None stands for the default state
    control: Tensor | None = None
    input_scale: Tensor | None = None
    output_gain: Tensor | None = None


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


class Reversal(NamedTuple):
    """Heads that read each row backwards from its length. `control` is in their order."""

    lengths: Tensor | None
    # Whether only the second half of the heads do. x may then be half as wide, for both to read.
    half: bool


def lswm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Sequence[Tensor] | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    resets: Tensor | None = None,
    backend: str | None = None,
    parallel: bool | None = False,
    recompute: bool = False,
    grad_clip: float | None = None,
) -> tuple[Tensor, LSWMState]:
    """Runs the LSWM recurrence over a batch of sequences.

    Args:
        x: [B, T, D] in fp32, bf16, fp16 or fp64, with any strides.
        weight: [6, D, D] in the order f, i, q, k, v, o, each laid out as in `nn.Linear`; or
            [H, 6, d, d] for H independent heads, where head j runs on features j·d to (j + 1)·d.
            It has x's dtype, except under autocast.
        bias: [6, D] or [H, 6, d], likewise.
        state: an `LSWMState` with fields [B, D]. None means h = c = 0 and q = k = v = 1.
        lengths: [B] integers from 0 to T, as a list or on any device. Past its length, a row's
            output is 0 and its state stands still. Padding affects nothing, even if it is NaN.
        resets: [B, T] booleans. Where true, the row takes the default state before that step.
        backend: "cuda", "triton", "cpu", "torch" or "reference". None picks the fastest.
        parallel: True runs chunks of a long sequence side by side, and None does so where it pays.
        recompute: keep only occasional states, and recompute the rest in the backward.
        grad_clip: clamp the gradient that is carried from step to step to ± this.

    Returns:
        Every step's h, as [B, T, D] in x's dtype or autocast's, and the final state.
    """
    options = Options(backend, parallel, recompute, grad_clip).checked()
    check_tensor("x", x, ("B", "T", "D"))
    check_parameters(weight, bias, x)
    rows, steps, features = x.shape
    initial = None if state is None else stacked(state, (rows, features), x)
    padding = None
    if lengths is not None:
        padding = padding_mask(checked_lengths(lengths, rows, steps, x.device), steps)
    if resets is not None:
        check_tensor("resets", resets, (rows, steps), (torch.bool,), x.device)
    if padding is not None and resets is not None and any_is_sharded((padding, resets)):
        from lswm_kernels._core.sharding import Shares

        padding, resets = map(Shares(padding, resets).distributed, (padding, resets))
    y, final = run(Inputs(x, weight, bias, initial, control_of(padding, resets)), options)
    return y, unstacked(final)


def run(
    inputs: Inputs, options: Options, reversal: Reversal | None = None
) -> tuple[Tensor, Tensor]:
    """Takes a checked call to the reference or to the op. Returns y and the final state."""
    reversing: tuple[Any, ...] = ()
    if reversal is not None:
        if not _kernels_reverse(inputs, options):
            return _reversed_by_copies(inputs, options, reversal)
        heads = inputs.weight.shape[0] if inputs.weight.dim() == 4 else 1
        reversing = heads // (1 + reversal.half), reversal.lengths
        if inputs.state is None:
            as_wide_as_y = inputs.x[..., :1].expand(-1, -1, heads * inputs.weight.shape[-1])
            inputs = inputs._replace(state=default_state(as_wide_as_y))
    if any_is_sharded(inputs):
        from lswm_kernels.recurrence.integrations.sharding import run_locally

        return run_locally(inputs, options)
    x, weight, bias, state, control, input_scale, output_gain = inputs
    autocast, precise = autocast_dtype(x), state_dtype(x.dtype)
    state, bias = default_state(x) if state is None else cast(state, precise), cast(bias, precise)
    scales = cast(input_scale, precise), cast(output_gain, precise)
    if options.backend == REFERENCE or exporting_to_onnx():
        y, final = _by_reference(
            Inputs(x, weight, bias, state, control, *scales), options.grad_clip
        )
    else:
        segments = 1  # keeps nothing, yet lets a program that is exported like this train
        if torch.is_grad_enabled() and (
            x.requires_grad or weight.requires_grad or bias.requires_grad or state.requires_grad
        ):
            segments = segment_count(x) if options.recompute else 0
        schedule = options.backend, options.parallel, segments, options.grad_clip
        y, final, _ = ops.recurrence(
            x, weight, bias, state, control, *schedule, *scales, autocast, *reversing
        )
    return cast(y, autocast or x.dtype), final


def _kernels_reverse(inputs: Inputs, options: Options) -> bool:
    """They cannot if time is cut into pieces, since each row turns round at its own length."""
    by_reference = options.backend == REFERENCE or exporting_to_onnx()
    cuts_time = options.parallel in (None, True) or options.recompute
    return not (by_reference or cuts_time or any_is_sharded(inputs))


def _reversed_by_copies(
    inputs: Inputs, options: Options, reversal: Reversal
) -> tuple[Tensor, Tensor]:
    def reordered(sequence: Tensor) -> Tensor:
        if not reversal.half:
            return in_reverse(sequence, reversal.lengths)
        features = inputs.weight.shape[0] * inputs.weight.shape[-1]
        return half_in_reverse(sequence, reversal.lengths, features)

    y, final = run(inputs._replace(x=reordered(inputs.x)), options)
    return reordered(y), final


def _by_reference(inputs: Inputs, grad_clip: float | None) -> tuple[Tensor, Tensor]:
    x, weight, bias, state, control, input_scale, output_gain = inputs
    assert state is not None
    if weight.dim() == 3:
        weight, bias = weight[None], bias[None]
    x, weight = cast(x, state.dtype), cast(weight, state.dtype)
    if input_scale is not None:
        if control is not None:  # a NaN in the padding would reach x's gradient
            x = x.masked_fill((control == Control.HOLD.value)[..., None], 0)
        x = scaled_input(x, input_scale, weight.shape[-1])
    if exporting_to_onnx():
        y, final = onnx.recurrence(x, weight, bias, state, control)
    else:
        with without_autocast(x):
            y, fields = reference.recurrence(x, weight, bias, state.unbind(1), control, grad_clip)
            final = torch.stack(fields, 1)
    return y if output_gain is None else y * output_gain, final


def check_parameters(weight: Tensor, bias: Tensor, x: Tensor) -> None:
    features = x.shape[2]
    shape: tuple[int, ...] = (6, features, features)
    if isinstance(weight, Tensor) and weight.dim() == 4:
        heads = weight.shape[0]
        if heads == 0 or features % heads:
            raise ValueError(f"weight has {heads} heads, which do not divide x's width, {features}")
        shape = (heads, 6, features // heads, features // heads)
    dtypes, device = AUTOCAST_DTYPES if autocast_dtype(x) else (x.dtype,), x.device
    check_tensor("weight", weight, shape, dtypes, device)
    check_tensor("bias", bias, shape[:-1], dtypes, device)
