"""The decoders of `LongConv` and `H3Conv`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lswm_kernels._core.compat import buffers_of, children_of
from lswm_kernels._core.decoder import Decoder, without_paused
from lswm_kernels._core.decoder_weights import as_panels, weight_and_bias
from lswm_kernels.conv.decoder import ConvDecoder, op
from lswm_kernels.conv.stream import Stream

Convolve = Callable[..., Tensor]  # takes a `ConvDecoder`, its input, and any gates


class LayerDecoder(Decoder):
    """A subclass writes its formula once, for channels last and any leading axes."""

    def _formula(self, x: Tensor, convolve: Convolve) -> Tensor:
        raise NotImplementedError

    def _step(self, x_t: Tensor, active: Tensor | None) -> Tensor:
        y = self._formula(x_t, lambda conv, u, *gates: conv._step(u, active, *gates))
        return without_paused(y, active)

    def _prefill(
        self, x: Tensor, slots: list[int], lengths: list[int], padding: Tensor | None
    ) -> Tensor:
        return self._formula(
            x, lambda conv, u, *gates: conv._prefill(u, slots, lengths, padding, *gates)
        )

    def _reset(self, slots: list[int]) -> None:
        for conv in self._convolutions():
            conv._reset(slots)

    def _copy(self, moves: dict[int, int]) -> None:
        for conv in self._convolutions():
            conv._copy(moves)

    def _convolutions(self) -> Iterable[Any]:
        return children_of(self)

    def _take_projection(self, name: str, module: nn.Module, inputs: int) -> None:
        weight, bias = weight_and_bias(module, inputs, self.like)
        self._register_weights(**{f"{name}_weight": weight, f"{name}_bias": bias})  # type: ignore[arg-type]


class LongConvDecoder(LayerDecoder):
    """The layer's convolutions run as one, on copies of the input that lie side by side."""

    output_weight: Tensor
    output_bias: Tensor

    def __init__(
        self,
        slots: int,
        streams: Sequence[Stream],
        like: Tensor,
        backend: str | None,
        output: nn.Module,
    ) -> None:
        super().__init__(slots, like.shape[-1], like)
        self.channels = len(streams)
        taps = torch.cat([stream.taps for stream in streams])
        skip = torch.cat([stream.skip for stream in streams if stream.skip is not None])
        self.conv = ConvDecoder(taps, skip, slots=slots, backend=backend)
        self._take_projection("output", output, len(taps))
        self._register_weights(output_panels=as_panels(self.output_weight))

    def _formula(self, x: Tensor, convolve: Convolve) -> Tensor:
        y = convolve(self.conv, self._copies(x))
        return op.long_conv_output(y, self.output_weight, self.output_bias)

    def _step(self, x_t: Tensor, active: Tensor | None) -> Tensor:
        (conv,), own = self._convolutions(), buffers_of(self)
        output = own["output_weight"], own["output_panels"], own["output_bias"]
        u = self._copies(x_t)
        return op.long_conv_step(u, *conv._operands(), *output, active, conv.backend)

    def _copies(self, x: Tensor) -> Tensor:
        return x if self.channels == 1 else x.tile(self.channels)


class H3Decoder(LayerDecoder):
    qkv_weight: Tensor
    qkv_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(
        self,
        slots: int,
        streams: Sequence[Stream],
        like: Tensor,
        backend: str | None,
        qkv: nn.Module,
        output: nn.Module,
        head_dim: int,
    ) -> None:
        super().__init__(slots, width := like.shape[-1], like)
        self.head_dim = head_dim
        self.key_conv, self.conv = (
            ConvDecoder(stream.taps, stream.skip, slots=slots, channels=channels, backend=backend)
            for stream, channels in zip(streams, (width, width * head_dim), strict=True)
        )
        self._take_projection("qkv", qkv, width)
        self._take_projection("output", output, width)

    def _formula(self, x: Tensor, convolve: Convolve) -> Tensor:
        q, k, v = linear(x, self.qkv_weight, self.qkv_bias).chunk(3, -1)
        k = convolve(self.key_conv, k)
        if self.head_dim == 1:
            y = convolve(self.conv, k, v, q)
        else:
            q, k, v = (each.unflatten(-1, (-1, self.head_dim, 1)) for each in (q, k, v))
            outer = k * v.mT
            memory = convolve(self.conv, outer.flatten(-3)).unflatten(-1, outer.shape[-3:])
            y = (memory * q).sum(-2).flatten(-2)
        return linear(y, self.output_weight, self.output_bias)
