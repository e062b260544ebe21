"""The convolution in ONNX's own operators, for any batch and length."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.compat import assume, exporting_to_onnx
from lswm_kernels.conv.reference import finished, for_each_channel


def convolution(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    reverse_kernel: Tensor | None,
    circular: bool,
    resets: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
) -> Tensor:
    """As `reference.convolution`."""
    if resets is not None:
        raise NotImplementedError("fft_conv cannot export `resets` to ONNX")
    batch, channels, length = u.shape
    z = u if pre_gate is None else u * pre_gate
    transform = _Transform((3 if circular else 2) * length, u.device)

    def spectrum(taps: Tensor, first_delay: int) -> tuple[Tensor, Tensor]:
        delays = torch.arange(first_delay + taps.shape[1], device=u.device)
        taps = pad(taps, (first_delay, 0))
        if circular:
            places = (delays % torch.full((), length, device=u.device)).expand_as(taps)
            taps = taps.new_zeros(taps.shape[0], length).scatter_add(1, places, taps)
        else:
            taps = taps.where(delays < length, 0)
        real, imaginary = transform(taps[..., None]).unbind(2)
        return for_each_channel(real, channels), for_each_channel(imaginary, channels)

    f_real, f_imaginary = spectrum(kernel, 0)
    if reverse_kernel is not None:  # reversing a response conjugates its spectrum
        real, imaginary = spectrum(reverse_kernel, 1)
        f_real, f_imaginary = f_real + real, f_imaginary - imaginary
    spectra = transform(z.reshape(batch * channels, length, 1)).unflatten(0, (batch, channels))
    real, imaginary = spectra.unbind(3)
    product = real * f_real - imaginary * f_imaginary, real * f_imaginary + imaginary * f_real
    linear = transform(torch.stack(product, 3).flatten(0, 1), inverse=1)[..., 0]

    positions = torch.arange(length, device=u.device)
    y = linear.index_select(1, positions)
    if circular:  # what spilled past either end comes back in at the other
        for start in (length, transform.size - length):
            y = y + linear.index_select(1, positions + start)
    return finished(y.unflatten(0, (batch, channels)), z, skip, bias, activation, post_gate)


class _Transform:
    """ONNX's DFT, at a power of two that the graph works out. Runtimes are slow at other sizes."""

    def __init__(self, points: int, device: torch.device) -> None:
        powers = 2 ** torch.arange(40, device=device)
        self.size = powers.where(powers >= points, powers[-1]).min()
        self.symbolic_size: Any = self.size.item()

    def __call__(self, rows: Tensor, inverse: int = 0) -> Tensor:
        """[rows, any length, 1 or 2] -> [rows, size, 2]. The input is cut or padded to the size."""
        shape = rows.shape[0], self.symbolic_size, 2
        return torch.onnx.ops.symbolic(
            "DFT", (rows, self.size), {"inverse": inverse}, dtype=rows.dtype, shape=shape
        )


def keeps_sizes_dynamic(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorates a layer's `_formula`, so that an example of one row exports for any batch.

    Whether a transposed view is contiguous depends on which of its sizes are 1. The tracer answers
    from the example, and then writes each such size into the graph as a constant. ONNX has no
    layouts, so the formula is traced with sizes that the tracer believes to be 2 or more.
    """

    @functools.wraps(formula)
    def traced(layer: Any, x: Tensor, run: Any) -> Tensor:
        if not exporting_to_onnx():
            return formula(layer, x, run)
        shape, run = [_assumed_above_one(size) for size in x.shape], copy.copy(run)
        if run.lengths is not None:
            run.lengths = _declared(run.lengths, shape[:1])
        return _declared(formula(layer, _declared(x, shape), run), x.shape)

    return traced


def _assumed_above_one(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    unknown = torch.full((), size).item()
    assume(unknown > 1)  # ONNX drops assertions, so the model still runs at 1
    return unknown


def _declared(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """The same tensor, with other symbols for its sizes."""
    return torch.onnx.ops.symbolic("Identity", (tensor,), dtype=tensor.dtype, shape=shape)
