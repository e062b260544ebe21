"""The FFT long convolution and the layers built on it."""

import torch

from lswm_kernels.conv import flops  # noqa: F401 - these modules register themselves with torch

if torch.distributed.is_available():
    from lswm_kernels.conv import sharding  # noqa: F401
