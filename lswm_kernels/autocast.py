"""What autocast asks of the operators."""

import torch
from torch import Tensor

from lswm_kernels._torch_compat import is_any_autocast_enabled

# Under autocast, arguments may mix these freely.
AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks of an operator with input `x`; None if it asks nothing."""
    if not is_any_autocast_enabled() and (x.is_cpu or x.is_cuda):
        return None
    kind = x.device.type
    if x.dtype == torch.float64 or kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def without_autocast(x: Tensor) -> torch.autocast:
    # Autocast refuses the meta device, even to be turned off.
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
