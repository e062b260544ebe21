"""Fused kernels for long sequences: the LSWM recurrence and an FFT long convolution."""

from lswm_kernels._core.decoder import Decoder
from lswm_kernels.conv.decoder import ConvDecoder
from lswm_kernels.conv.functional import fft_conv
from lswm_kernels.conv.layers import ConvCache, H3Conv, LongConv, parameter_groups
from lswm_kernels.conv.stream import ConvStream
from lswm_kernels.recurrence.functional import lswm
from lswm_kernels.recurrence.layers import LSWM
from lswm_kernels.recurrence.layers.encoder import LSWMEncoder
from lswm_kernels.recurrence.schedules.parallel import ParallelReport, parallel_reports
from lswm_kernels.recurrence.state import LSWMState

__version__ = "0.3.0"

__all__ = [
    "LSWM",
    "ConvCache",
    "ConvDecoder",
    "ConvStream",
    "Decoder",
    "H3Conv",
    "LSWMEncoder",
    "LSWMState",
    "LongConv",
    "ParallelReport",
    "fft_conv",
    "lswm",
    "parallel_reports",
    "parameter_groups",
]
