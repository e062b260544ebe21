"""The choices that describe a learned convolution, and their checks."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from lswm_kernels._core.checks import check_choice, check_count, check_probability

Smooth = Literal["time", "frequency"]
Init = Literal["geometric", "random"]
Form = Literal["direct", "implicit"]


@dataclass(frozen=True)
class ConvOptions:
    """The arguments that `LongConv` and `H3Conv` share; `LongConv` describes them."""

    max_len: int
    bidirectional: bool
    squash: float
    smooth: Smooth | None
    kernel_dropout: float
    init: Init
    kernel: Form
    butterfly: bool

    def __post_init__(self) -> None:
        check_count("max_len", self.max_len)
        check_choice("bidirectional", self.bidirectional, (False, True))
        check_choice("butterfly", self.butterfly, (False, True))
        if not isinstance(self.squash, Real) or isinstance(self.squash, bool):
            raise TypeError(f"squash must be a threshold (0 turns it off), got {self.squash!r}")
        if not 0 <= self.squash < math.inf:
            raise ValueError(f"squash must be finite and at least 0, got {self.squash}")
        check_choice("smooth", self.smooth, [None, *get_args(Smooth)])
        check_probability("kernel_dropout", self.kernel_dropout)
        check_choice("init", self.init, get_args(Init))
        check_choice("kernel", self.kernel, get_args(Form))
        if self.butterfly and not self.bidirectional:
            raise ValueError(
                "butterfly=True needs bidirectional=True: once its matrices have trained, "
                "every output reads later inputs, so the layer cannot be causal"
            )


def convolution_names(channels: int) -> list[str]:
    """`LongConv` has a convolution for each of its channels."""
    return ["conv", *(f"conv_{channel}" for channel in range(1, channels))]
