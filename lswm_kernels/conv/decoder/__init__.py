"""`ConvDecoder`: one convolution's slots. The layers' decoders are built from it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lswm_kernels._core.checks import check_choice, check_count, check_tensor
from lswm_kernels._core.compat import Load, buffers_of
from lswm_kernels._core.decoder import Decoder
from lswm_kernels._core.decoder_weights import copied, reading
from lswm_kernels._core.tensors import AUTOCAST_DTYPES, cast, widened
from lswm_kernels.conv import backends
from lswm_kernels.conv.decoder import op, rings
from lswm_kernels.conv.decoder.filters import Filters
from lswm_kernels.conv.decoder.rings import Rings
from lswm_kernels.conv.functional import check_taps
from lswm_kernels.conv.stream import CHUNK, gated, span_of


class ConvDecoder(Decoder):
    """A `Decoder` for a causal `fft_conv` with a kernel of your own.

    As in every decoder, channels come last: a step takes [slots, H], and `prefill` [n, L, H].

    Args:
        kernel: [G, K], as for `fft_conv`. The decoder keeps a copy.
        skip: [H] or [G], as for `fft_conv`.
        slots: How many requests it holds.
        channels: H, if that is neither `skip`'s length nor G.
        backend: As for `fft_conv`.
    """

    positions: Tensor
    chunk: Tensor
    ring: Tensor
    taps: Tensor
    skip: Tensor | None
    signature: Tensor  # of the taps; it is saved with the state, which is useless with others

    def __init__(
        self,
        kernel: Tensor,
        skip: Tensor | None = None,
        *,
        slots: int,
        channels: int | None = None,
        backend: str | None = None,
    ) -> None:
        check_tensor("kernel", kernel, ("G", "K"))
        if skip is not None:
            check_tensor("skip", skip, ("H",))
        check_choice("backend", backend, backends.CHOICES)
        channels = len(kernel if skip is None else skip) if channels is None else channels
        check_count("channels", channels)
        with reading():
            super().__init__(slots, channels, kernel)
            self.backend = backend
            if backend is not None:  # one that cannot run would otherwise fail only at a tile
                backends.choose(backend, kernel.device, kernel.dtype, CHUNK)
            taps, skip = widened(copied(kernel)), None if skip is None else widened(copied(skip))
            check_taps(taps.new_empty(0, channels, 0), taps, skip, None, mixed=False)
            self._register_weights(
                skip=skip, **Filters.of(taps, skip, channels)._asdict(), wide=True
            )
            weights = torch.arange(taps.shape[1], device=taps.device).cos()
            self._register_state(
                positions=taps.new_zeros(slots, dtype=torch.int64),
                chunk=taps.new_zeros(slots, CHUNK, channels),
                ring=taps.new_zeros(slots, channels, span_of(taps)),
                signature=torch.stack([taps.abs().sum(1), (taps * weights).sum(1)]),
            )

    def _input_dtypes(self, own: torch.dtype) -> tuple[torch.dtype, ...]:
        return (own,) if own == torch.float64 else AUTOCAST_DTYPES

    def _operands(self) -> tuple[Tensor, ...]:
        """The fields of `Rings`, and then those of `Filters`."""
        own = buffers_of(self)
        filters = own["first_taps"], own["taps"], own["spectra"]
        return own["positions"], own["chunk"], own["ring"], *filters

    def _step(
        self,
        x_t: Tensor,
        active: Tensor | None,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
    ) -> Tensor:
        return op.step(x_t, *self._operands(), active, pre_gate, post_gate, self.backend)

    def _prefill(
        self,
        x: Tensor,
        slots: list[int],
        lengths: list[int],
        padding: Tensor | None,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
    ) -> Tensor:
        z = gated(widened(x), pre_gate).mT
        y = rings.prefill(z, slots, lengths, self._rings(), self.taps, self.skip, self.backend)
        return cast(gated(y.mT, post_gate), x.dtype)

    def _reset(self, slots: list[int]) -> None:
        index = self._index(slots)
        self.positions.index_fill_(0, index, 0)
        self.chunk.index_fill_(0, index, 0)

    def _copy(self, moves: dict[int, int]) -> None:
        state, positions = self._rings(), self.positions.tolist()
        held = {
            slot: self.ring[slot, :, : state.filled(positions[slot])] for slot in moves.values()
        }
        held = {slot: places.clone() if slot in moves else places for slot, places in held.items()}
        for slot, source in moves.items():
            self.ring[slot, :, : held[source].shape[1]] = held[source]
        targets, sources = self._index(moves), self._index(moves.values())
        for small in (self.positions, self.chunk):
            small.index_copy_(0, targets, small.index_select(0, sources))

    def _rings(self) -> Rings:
        return Rings(self.positions, self.chunk, self.ring)

    @contextmanager
    def _loading(self, load: Load) -> Iterator[None]:
        own, stored = self.signature, load.state_dict.get(load.prefix + "signature")
        # The tolerance is for taps that another device has computed.
        if stored is not None and (
            stored.shape != own.shape or ((stored.to(own) - own).abs() > 1e-4 * own[0]).any()
        ):
            raise ValueError(
                "this state was saved by a decoder with another kernel; make the decoder from the "
                "same weights, or prefill the requests again"
            )
        yield
