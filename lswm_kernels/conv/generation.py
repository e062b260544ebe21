"""`ConvStream`: generation for layers that have kernels of their own."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from lswm_kernels.autocast import without_autocast
from lswm_kernels.conv import backends
from lswm_kernels.conv.functional import check_taps, fft_conv
from lswm_kernels.conv.stream import Stream, without_padding
from lswm_kernels.tensors import widened
from lswm_kernels.validation import check_choice, check_tensor, checked_lengths


class ConvStream:
    """A causal `fft_conv` that takes its input a piece at a time.

    A step costs O(log² K) on average, and together the pieces give what one call of `fft_conv` on
    the whole input would. A stream never changes: each method returns the next one, so an old one
    can be continued any number of times. Gradients flow through it, and `torch.load` accepts it.

    Args:
        kernel: [G, K], as for `fft_conv`. The stream keeps a copy, so after the kernel changes,
            start a new one.
        skip: [H] or [G], as for `fft_conv`.
        backend: Passed to `fft_conv`.
    """

    def __init__(
        self, kernel: Tensor, skip: Tensor | None = None, *, backend: str | None = None
    ) -> None:
        check_tensor("kernel", kernel, ("G", "K"))
        if skip is not None:
            check_tensor("skip", skip, ("H",))
        check_choice("backend", backend, backends.CHOICES)
        self._kernel = widened(kernel).clone()
        self._skip = None if skip is None else widened(skip).clone()
        self._backend = backend
        self._stream: Stream | None = None  # the first input sets B and H

    def prefill(
        self, u: Tensor, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, "ConvStream"]:
        """Takes the next L positions.

        Args:
            u: [B, H, L], for any L.
            lengths: [B]. Each row takes only this many positions, and its later outputs are 0.

        Returns:
            y, with u's shape and dtype, and the stream after each row's last position.
        """
        self._check("u", u, "L")
        ends = None if lengths is None else checked_lengths(lengths, len(u), u.shape[2], u.device)
        y, after = self._extended(without_padding(u, ends, 2), ends)
        return without_padding(y, ends, 2), after

    def step(self, u_t: Tensor) -> tuple[Tensor, "ConvStream"]:
        """Takes one position, u_t [B, H]. Returns the output there, and the next stream."""
        self._check("u_t", u_t)
        y, after = self._extended(u_t[..., None], None)
        return y[..., 0], after

    def select(self, rows: Tensor | Sequence[int]) -> "ConvStream":
        """The stream of these rows of the batch, as indices (repeats allowed) or as a mask."""
        return self if self._stream is None else self._at(self._stream.select(rows))

    def _check(self, name: str, u: Tensor, *time: str) -> None:
        sizes = ("B", "H") if self._stream is None else self._stream.due.shape[1:3]
        narrow = (torch.float32, torch.bfloat16, torch.float16)
        dtypes = (torch.float64,) if self._kernel.dtype == torch.float64 else narrow
        check_tensor(name, u, (*sizes, *time), dtypes)
        if self._stream is None or u.device != self._kernel.device:
            check_taps(u, self._kernel, self._skip, None, mixed=False)

    def _extended(self, u: Tensor, lengths: Tensor | None) -> tuple[Tensor, "ConvStream"]:
        if self._stream is not None:
            y, stream = self._stream.extend(widened(u), lengths, self._backend)
            return y.to(u.dtype), self._at(stream)
        with without_autocast(u):
            y = fft_conv(u, self._kernel, self._skip, backend=self._backend)
        return y, self._at(Stream.after(u, lengths, self._kernel, self._skip, self._backend))

    def _at(self, stream: Stream) -> "ConvStream":
        moved = copy.copy(self)
        moved._stream = stream
        return moved


torch.serialization.add_safe_globals([ConvStream])
