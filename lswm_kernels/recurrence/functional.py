"""`lswm`, the bare recurrence, and the checks of its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lswm_kernels.autocast import AUTOCAST_DTYPES, autocast_dtype
from lswm_kernels.recurrence.call import control_of
from lswm_kernels.recurrence.resolve import Options, run
from lswm_kernels.recurrence.state import LSWMState, stacked, unstacked
from lswm_kernels.validation import check_tensor, checked_lengths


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
    y, final = run(options, initial, control_of(padding, resets), x, weight, bias)
    return y, unstacked(final)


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


def padding_mask(lengths: Tensor, steps: int) -> Tensor:
    """[B, T], true past each row's length."""
    # `new_ones`, unlike `arange`, gives a DTensor for a DTensor.
    return lengths.new_ones(steps, dtype=torch.int64).cumsum(0) > lengths[:, None]
