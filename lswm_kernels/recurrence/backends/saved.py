"""What a forward sweep on a GPU saves: c, q, k, v, u, af, ai and ao, side by side for each feature.

In float16 it holds c's signed square root, since c can pass 65,504; see record.cuh.
"""

import torch
from torch import Tensor

FIELDS = 8


def saved_size(dtype: torch.dtype, heads: int, width: int) -> int:
    return FIELDS * heads * width


def saved_state(saved: Tensor, heads: int, width: int) -> Tensor:
    state = saved.unflatten(-1, (-1, FIELDS))[..., :4].mT
    if saved.dtype == torch.float16:
        state = state.float()
        state[..., 0, :] *= state[..., 0, :].abs()
    return state
