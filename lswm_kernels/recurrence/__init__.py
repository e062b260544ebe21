"""The LSWM recurrence.

A call travels one way: `layers` or `functional` checks it, `resolve` decides how it runs, `ops`
ties it into autograd, `schedules` may cut it up in time, and one of the `backends` runs it.
"""

import torch

from lswm_kernels.recurrence import flops  # noqa: F401 - these register themselves with torch

if torch.distributed.is_available():
    from lswm_kernels.recurrence import sharding  # noqa: F401
