"""The layers that are built on the recurrence."""

from lswm_kernels.recurrence.layers.encoder import LSWMEncoder
from lswm_kernels.recurrence.layers.lswm import LSWM

__all__ = ["LSWM", "LSWMEncoder"]
