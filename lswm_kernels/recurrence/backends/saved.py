"""What a forward sweep on a GPU saves: c, q, k, v, u, af, ai and ao, side by side for each feature.

In float16 it holds c's signed square root, since c can pass 65,504; see record.cuh.
"""

import torch
from torch import Tensor

from lswm_kernels.recurrence.call import SAVED_FIELDS


def saved_state(saved: Tensor, heads: int, width: int) -> Tensor:
    return decoded(fields_of(saved)[..., :4, :])


def fields_of(saved: Tensor) -> Tensor:
    """[..., S] -> a view [..., 8, D]."""
    return saved.unflatten(-1, (-1, SAVED_FIELDS)).mT


def decoded(fields: Tensor) -> Tensor:
    """Saved fields [..., n, D], of which c is the first, as the values that they stand for."""
    if fields.dtype == torch.float16:
        fields = fields.float()
        fields[..., 0, :] *= fields[..., 0, :].abs()
    return fields


def encoded_cell(c: Tensor, dtype: torch.dtype) -> Tensor:
    return c.abs().sqrt_().copysign_(c) if dtype == torch.float16 else c
