"""Layers built on `fft_conv`."""

from lswm_kernels.conv.layers.base import parameter_groups
from lswm_kernels.conv.layers.cache import ConvCache
from lswm_kernels.conv.layers.h3_conv import H3Conv
from lswm_kernels.conv.layers.long_conv import LongConv

__all__ = ["ConvCache", "H3Conv", "LongConv", "parameter_groups"]
