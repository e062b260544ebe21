"""The LongConv layer of Fu et al. (arXiv 2302.06646)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import glu

from lswm_kernels._core.checks import check_count
from lswm_kernels._core.decoder import Decoder
from lswm_kernels.conv.integrations.onnx import keeps_sizes_dynamic
from lswm_kernels.conv.layers import safari
from lswm_kernels.conv.layers.base import ConvLayer
from lswm_kernels.conv.layers.convolution import Convolution, Run
from lswm_kernels.conv.layers.decoders import LongConvDecoder
from lswm_kernels.conv.layers.options import ConvOptions, Form, Init, Smooth, convolution_names
from lswm_kernels.conv.stream import Stream


class LongConv(ConvLayer):
    """A long convolution with a skip on each feature, then GELU, dropout, a linear layer and GLU.

    Args:
        d_model: The width of the input and of the output.
        max_len: The kernel's length. The input may be shorter or longer.
        channels: Kernels for each feature. Their results lie side by side for the linear layer.
        bidirectional: Add a second kernel over later positions. The layer is causal without it.
        squash: Shrink every tap towards 0 by this much. A tap that it zeroes stops learning. The
            default is 0, until a checkpoint is loaded that ran with another.
        smooth: Before squashing, smooth the kernel over "time" or over "frequency".
        kernel_dropout: The chance that training drops a tap.
        init: "geometric" gives each feature its own decay; "random" gives all the same reach.
        kernel: "direct" learns every tap. "implicit" computes the taps with a small network,
            whose size does not depend on `max_len`.
        butterfly: Learn the FFT's own matrices too. It needs `bidirectional`.
        dropout: The chance that training drops a value after the GELU.
        backend: Passed to `fft_conv`.
        device: As in `torch.nn`.
        dtype: As in `torch.nn`. Taps and transforms are fp32 in a 16-bit layer.
    """

    def __init__(
        self,
        d_model: int,
        max_len: int,
        *,
        channels: int = 1,
        bidirectional: bool = False,
        squash: float | None = None,
        smooth: Smooth | None = None,
        kernel_dropout: float = 0.0,
        init: Init = "geometric",
        kernel: Form = "direct",
        butterfly: bool = False,
        dropout: float = 0.0,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = ConvOptions(
            max_len,
            bidirectional,
            0 if squash is None else squash,
            smooth,
            kernel_dropout,
            init,
            kernel,
            butterfly,
        )
        super().__init__(d_model, backend, squash_given=squash is not None)
        check_count("channels", channels)
        self.channels = channels
        for name in convolution_names(channels):
            self.add_module(name, Convolution(d_model, options, 1.0, device=device, dtype=dtype))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(channels * d_model, 2 * d_model, device=device, dtype=dtype)

    @classmethod
    def from_safari(
        cls, state_dict: Mapping[str, Tensor], squash: float, **options: Any
    ) -> "LongConv":
        """The layer that a HazyResearch/safari `LongConv` checkpoint describes.

        Args:
            state_dict: One layer's tensors, with any prefix removed from the keys. They set the
                sizes, the direction, the device and the dtype.
            squash: safari's `lam`, which a checkpoint does not record.
            options: Further arguments of this class, such as the `smooth` that it trained with.
        """
        weights = safari.long_conv_weights(state_dict)
        return safari.load(cls, weights, squash, **{"channels": len(state_dict["D"]), **options})

    @keeps_sizes_dynamic
    def _formula(self, x: Tensor, run: Run) -> Tensor:
        # A CPU transposes x in cache as it goes. On a GPU, one copy serves all the passes.
        u = x.mT if x.is_cpu else x.mT.contiguous()
        convolutions = (getattr(self, name) for name in convolution_names(self.channels))
        parts = [conv(u, run=run, activation="gelu").transpose(0, 1) for conv in convolutions]
        y = torch.cat(parts) if len(parts) > 1 else parts[0]
        return glu(self.output(self.dropout(y.permute(1, 2, 0))))

    def _decoder(self, slots: int, streams: Sequence[Stream], like: Tensor) -> Decoder:
        return LongConvDecoder(slots, streams, like, self.backend, self.output)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, channels={self.channels}"
