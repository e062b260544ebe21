"""The state that the recurrence carries from step to step.

Users see five tensors. Inside the library it is *stacked*: one tensor [..., 5, D].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.checks import check_tensor
from lswm_kernels._core.compat import register_named_tuple, stack
from lswm_kernels._core.lengths import upload
from lswm_kernels._core.tensors import is_plain
from lswm_kernels.recurrence.reference import DEFAULT_STATE


class LSWMState(NamedTuple):
    """The recurrence's state: five tensors of one shape, in float32 (float64 for float64 input).

    From `lswm` each is [B, D], and from `LSWM` [layers · directions, B, hidden_size]. The default
    state has h = c = 0 and q = k = v = 1.

    Attributes:
        h: the output of the last step.
        c: the cell, which holds the long memory.
        q: the query, by which the cell is read.
        k: the key, one factor of what is written to the cell.
        v: the value, the other factor.
    """

    h: Tensor
    c: Tensor
    q: Tensor
    k: Tensor
    v: Tensor

    def detach(self) -> "LSWMState":
        """The same values, cut off from autograd's graph."""
        return LSWMState(*[field.detach() for field in self])

    def to(self, *args: Any, **kwargs: Any) -> "LSWMState":
        """Applies `Tensor.to` to every field."""
        return LSWMState(*[field.to(*args, **kwargs) for field in self])

    def select(self, rows: Tensor | Sequence[int] | slice | int) -> "LSWMState":
        """The state of some rows of a batch, in the order given.

        Args:
            rows: indices, which may repeat; or a slice, or [B] booleans. One integer keeps the
                batch axis.
        """
        if not isinstance(rows, slice):
            rows = torch.as_tensor(rows).reshape(-1)
            rows = rows if rows.numel() else rows.long()
            if rows.is_cpu and not self.h.is_cpu:  # a wrong index then raises at once
                rows = upload(torch.arange(self.h.shape[-2], device="cpu")[rows], self.h.device)
        return LSWMState(*[field[..., rows, :] for field in self])

    def reset(self, mask: Tensor | Sequence[bool]) -> "LSWMState":
        """A new state, in which the rows where `mask` [B] is true are back at the default."""
        mask = upload(torch.as_tensor(mask), self.h.device)
        check_tensor("mask", mask, self.h.shape[-2:-1], (torch.bool,))
        pairs = zip(self, DEFAULT_STATE, strict=True)
        return LSWMState(*[field.masked_fill(mask[..., None], value) for field, value in pairs])


# Exported models return it, and checkpoints of a stream hold it.
register_named_tuple(LSWMState, "lswm_kernels.LSWMState")
torch.serialization.add_safe_globals([LSWMState])

_FIELD_NAMES = tuple(f"state.{name}" for name in LSWMState._fields)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """16 bits cannot hold a long memory."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def default_state(x: Tensor) -> Tensor:
    """Stacked, for input x [B, T, D]."""
    rows, _, features = x.shape
    h_and_c = x.new_zeros((rows, 2, features), dtype=state_dtype(x.dtype))
    return torch.constant_pad_nd(h_and_c, (0, 0, 0, 3), 1)


def stacked(
    state: Sequence[Tensor], shape: tuple[int, ...], x: Tensor, output_gain: Tensor | None = None
) -> Tensor:
    """Checks a user's state for input x, and stacks it, with `output_gain` taken off its h.

    Each field must have `shape`.
    """
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"state must be an LSWMState or None, got {type(state).__name__}")
    if len(state) != len(_FIELD_NAMES):
        raise ValueError(
            f"state must have the five fields h, c, q, k, v, got {len(state)}. In place of an "
            "LSTM's (h, c), start from None or layer.initial_state(batch_size), and pass back the "
            "whole state that a call returns"
        )
    dtypes, device = (state_dtype(x.dtype), x.dtype), x.device
    for name, field in zip(_FIELD_NAMES, state):  # noqa: B905 - `strict` slows every call
        check_tensor(name, field, shape, dtypes, device)
    if output_gain is not None:
        state = (state[0] / output_gain, *state[1:])
    return stack(state, -2)


def unstacked(state: Tensor) -> LSWMState:
    """[..., 5, D] -> five contiguous fields [..., D] that can be changed or detached in place."""
    if not is_plain(state):  # vmap lacks unbind_copy in torch 2.11
        fields = [state.select(state.dim() - 2, index) for index in range(5)]
        return LSWMState(*[field.clone(memory_format=torch.contiguous_format) for field in fields])
    return LSWMState(*torch.unbind_copy(state, -2))  # type: ignore[func-returns-value, misc]
