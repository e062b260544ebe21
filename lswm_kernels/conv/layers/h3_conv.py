"""H3 (Fu, Dao et al., arXiv 2212.14052) with long convolutions for its two state-space models."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lswm_kernels._core.checks import check_count
from lswm_kernels._core.decoder import Decoder
from lswm_kernels.conv.in_place import by_head, split_channels
from lswm_kernels.conv.integrations.onnx import keeps_sizes_dynamic
from lswm_kernels.conv.layers import safari
from lswm_kernels.conv.layers.base import ConvLayer
from lswm_kernels.conv.layers.convolution import Convolution, Run
from lswm_kernels.conv.layers.decoders import H3Decoder
from lswm_kernels.conv.layers.options import ConvOptions, Form, Init, Smooth
from lswm_kernels.conv.stream import Stream, without_padding

# The skips start as small as a tap. At 1, as in safari, each position's own q·k·v drowns what the
# kernels fetch from others, and both recall and text are learned more slowly.
SKIP_STD = 0.02


class H3Conv(ConvLayer):
    """Projects to q, k and v, convolves k, and reads the convolved k vᵀ of each head with q.

    Args:
        head_dim: Features in a head. Head j covers features j·head_dim to (j + 1)·head_dim, and has
            one kernel for all entries of its k vᵀ, so work and memory grow in proportion.

    The other arguments are those of `LongConv`.
    """

    def __init__(
        self,
        d_model: int,
        max_len: int,
        *,
        head_dim: int = 1,
        bidirectional: bool = False,
        squash: float | None = None,
        smooth: Smooth | None = None,
        kernel_dropout: float = 0.0,
        init: Init = "geometric",
        kernel: Form = "direct",
        butterfly: bool = False,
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
        check_count("head_dim", head_dim)
        if d_model % head_dim:
            raise ValueError(f"head_dim must divide d_model = {d_model}, got {head_dim}")
        self.head_dim = head_dim
        self.qkv = ChannelMajorLinear(d_model, 3 * d_model, device=device, dtype=dtype)
        self.key_conv = Convolution(d_model, options, SKIP_STD, device=device, dtype=dtype)
        self.conv = Convolution(d_model // head_dim, options, SKIP_STD, device=device, dtype=dtype)
        self.output = nn.Linear(d_model, d_model, device=device, dtype=dtype)

    @classmethod
    def from_safari(
        cls, state_dict: Mapping[str, Tensor], squash: float, **options: Any
    ) -> "H3Conv":
        """The layer that a HazyResearch/safari `H3Conv` checkpoint describes.

        Args:
            state_dict: One layer's tensors, with any prefix removed from the keys. They set the
                sizes, the direction, the device and the dtype.
            squash: safari's `lam`, which a checkpoint does not record.
            options: Further arguments of this class, such as the `smooth` that it trained with.
        """
        return safari.load(cls, safari.h3_conv_weights(state_dict), squash, **options)

    @keeps_sizes_dynamic
    def _formula(self, x: Tensor, run: Run) -> Tensor:
        # From one projection to the other, rows are shaped [B, H, L] and laid out as [H, B, L].
        qkv = self.qkv(x).mT
        if self.options.bidirectional:  # the bias has filled the padding again
            qkv = without_padding(qkv, run.lengths, 2)
        q, k, v = split_channels(qkv, 3)
        k = self.key_conv(k, run=run)
        if self.head_dim == 1:
            return self.output(self.conv(k, v, q, run=run).mT)
        outer = by_head(k, self.head_dim, 2) * by_head(v, self.head_dim, 1)
        memory = self.conv(outer.flatten(0, 2).transpose(0, 1), run=run)
        memory = memory.transpose(0, 1).unflatten(0, outer.shape[:3])
        y = (memory * by_head(q, self.head_dim, 2)).sum(1, dtype=memory.dtype)
        return self.output(y.flatten(0, 1).permute(1, 2, 0))

    def _decoder(self, slots: int, streams: Sequence[Stream], like: Tensor) -> Decoder:
        return H3Decoder(slots, streams, like, self.backend, self.qkv, self.output, self.head_dim)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, head_dim={self.head_dim}"


class ChannelMajorLinear(nn.Linear):
    """An `nn.Linear` whose output [..., features] lies in memory with the features outermost."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        # A quantised weight wraps other tensors, and may implement `linear` and nothing else.
        if hasattr(weight, "__tensor_flatten__"):
            return linear(input, weight, bias)
        y = torch.addmm(bias[:, None], weight, input.reshape(-1, self.in_features).T)
        return y.T.view(*input.shape[:-1], self.out_features)
