"""The convolution on `torch.fft`, for any device.

Its transforms are complex. In a batch of real ones, cuFFT may pack two rows together, and then one
row's NaN reaches the other (pytorch#113956). As in the fused kernels, 2M real values become M
complex points, so this costs no more arithmetic.

Conjugates are computed at once. Under a dispatch mode, an op's body ignores a lazy `conj()`.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lswm_kernels.conv.backends import documents
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.reference import ACTIVATIONS

GROUP_POINTS = 2**25  # rows go through in groups of this size, which bounds the scratch memory
SMALLEST_BUCKET = 2  # documents are padded in memory, to the size of their bucket

THROUGH_ACTIVATION = {"silu": torch.ops.aten.silu_backward, "gelu": torch.ops.aten.gelu_backward}

Group = tuple[slice, slice]  # samples, channels


def unsupported(device: torch.device, dtype: torch.dtype, length: int) -> str | None:
    return None


def forward(call: Call, y: Tensor) -> None:
    if call.resets is not None:
        return _forward_by_document(call, y)
    transform = Transform(call)
    for filters, channels in transform.filter_groups():
        f = transform.of_taps(filters, channels)
        for group in transform.row_groups(channels):
            z = transform.of_rows(transform.gated(call.u, call.pre_gate, group))
            a = _biased(transform.to_rows(z.mul_(f)), call.bias, channels)
            _store(y, ACTIVATIONS[call.activation](a), call.post_gate, group)


def backward(call: Call, dy: Tensor, gradients: Gradients) -> None:
    if call.resets is not None:
        return _backward_by_document(call, dy, gradients)
    transform, activated = Transform(call), call.activation is not None
    if gradients.bias is not None:
        gradients.bias.zero_()
    for filters, channels in transform.filter_groups():
        if gradients.needs_f or activated:
            f = transform.of_taps(filters, channels)
        df = None
        for group in transform.row_groups(channels):
            if gradients.needs_z or activated:
                z = transform.of_rows(transform.gated(call.u, call.pre_gate, group))
            if gradients.needs_output or activated:
                a = _biased(transform.to_rows(z * f), call.bias, channels)
            if gradients.needs_output:
                _store(gradients.post_gate, ACTIVATIONS[call.activation](a), dy, group)
            if gradients.needs_g:
                g = transform.gated(dy, call.post_gate, group)
                if call.activation is not None:
                    g = THROUGH_ACTIVATION[call.activation](g.contiguous(), a)
            if gradients.bias is not None:
                gradients.bias[channels] += g.contiguous().sum((0, 2))
            if gradients.needs_df or gradients.needs_dz:
                g = transform.of_rows(g)
            if gradients.needs_df:
                share = z.conj_physical_().mul_(g).sum(0)
                df = share if df is None else df.add_(share)
            if gradients.needs_dz:
                dz = transform.to_rows(g.mul_(f.conj_physical()))
                _store(gradients.u, dz, call.pre_gate, group)
                _store(gradients.pre_gate, dz, call.u, group)
        if df is not None:
            transform.store_taps(gradients, df, filters, channels)


def _biased(rows: Tensor, bias: Tensor | None, channels: slice) -> Tensor:
    return rows if bias is None else rows + bias[channels, None]


def _store(out: Tensor | None, rows: Tensor, gate: Tensor | None, group: Group) -> None:
    if out is None:
        return
    if gate is None:
        out[group].copy_(rows)
    else:
        torch.mul(rows, gate[group], out=out[group])


class Transform:
    """The FFT of one call, and its groups. Spectra are [..., filters, sharers, M].

    The points are x[n] + i·x[M + n]. Turning point n by n / 4M of a circle makes an ordinary FFT
    convolve modulo X^2M + 1. A circular call needs the row's own period, so it has M = L, with no
    imaginary parts and no turns.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.batch, channels, self.length = call.u.shape
        reach = max(call.lookbehind, call.lookahead)
        self.size = self.length if call.circular else fast_size((self.length + reach + 1) // 2)
        self.period, self.wrap_sign = (self.size, 1) if call.circular else (2 * self.size, -1)
        angles = torch.arange(self.size, dtype=call.kernel.dtype, device=call.u.device)
        angles *= 0 if call.circular else math.pi / self.period
        self.turns = torch.complex(angles.cos(), angles.sin())
        self.own_skips = call.skip is not None and len(call.skip) == channels
        rows = max(1, GROUP_POINTS // (self.size * call.sharers))
        self.group_samples = min(self.batch, rows)
        self.group_filters = rows // self.group_samples

    def filter_groups(self) -> Iterator[tuple[slice, slice]]:
        """Some filters, and the channels that use them."""
        filters, channels = len(self.call.kernel), self.call.u.shape[1]
        step = self.group_filters
        return zip(_slices(filters, step), _slices(channels, step * self.call.sharers), strict=True)

    def row_groups(self, channels: slice) -> Iterator[Group]:
        return ((samples, channels) for samples in _slices(self.batch, self.group_samples))

    def gated(self, rows: Tensor, gate: Tensor | None, group: Group) -> Tensor:
        values = rows[group].to(self.call.kernel.dtype)  # a product in 16 bits would be rounded
        return values if gate is None else values * gate[group]

    def of_rows(self, values: Tensor) -> Tensor:
        return self._forward(values).unflatten(1, (-1, self.call.sharers))

    def of_taps(self, filters: slice, channels: slice) -> Tensor:
        """The impulse response's spectrum, which also carries the round trip's 1 / M."""
        kernel, reverse, skip = self.call.kernel[filters], self.call.reverse_kernel, self.call.skip
        response = kernel.new_zeros(len(kernel), self.period)
        response[:, : kernel.shape[1]] = kernel
        if reverse is not None:
            response[:, -reverse.shape[1] :] = self.wrap_sign * reverse[filters].flip(1)
        spectrum = self._forward(response)[:, None]
        if skip is not None:  # its spectrum is constant
            skip = skip[channels if self.own_skips else filters]
            spectrum = spectrum + skip.reshape(len(kernel), -1, 1)
        return spectrum / self.size

    def to_rows(self, spectrum: Tensor) -> Tensor:
        return self._inverse(spectrum.flatten(1, 2), self.length)

    def store_taps(self, to: Gradients, spectrum: Tensor, filters: slice, channels: slice) -> None:
        df = self._inverse(spectrum.sum(1) / self.size, self.period)
        if to.kernel is not None:
            to.kernel[filters] = df[:, : to.kernel.shape[1]]
        if to.reverse_kernel is not None:
            to.reverse_kernel[filters] = self.wrap_sign * df[:, -self.call.lookahead :].flip(1)
        if to.skip is not None and self.own_skips:
            to.skip[channels] = spectrum.real.mean(2).flatten()
        elif to.skip is not None:
            to.skip[filters] = df[:, 0]

    def _forward(self, values: Tensor) -> Tensor:
        points = self.turns.new_zeros(*values.shape[:-1], self.size)
        for part, half in zip(
            (points.real, points.imag), values.split(self.size, -1), strict=False
        ):
            part[..., : half.shape[-1]] = half
        return torch.fft.fft(points.mul_(self.turns))

    def _inverse(self, spectrum: Tensor, count: int) -> Tensor:
        points = torch.fft.ifft(spectrum, norm="forward").mul_(self.turns.conj_physical())
        if count <= self.size:
            return points.real[..., :count]
        return torch.cat([points.real, points.imag[..., : count - self.size]], -1)


def _slices(total: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, total, step))


@functools.lru_cache(maxsize=1024)
def fast_size(least: int) -> int:
    """The smallest size from `least` up whose odd factor is one that FFTs do quickly."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 25))


def _forward_by_document(call: Call, y: Tensor) -> None:
    for bucket, cut in documents.buckets(call, SMALLEST_BUCKET):
        unpacked = documents.Unpacked(bucket, call.u)
        result = unpacked.zeros()
        forward(unpacked.of_call(cut), result)
        unpacked.scatter(result, y)


def _backward_by_document(call: Call, dy: Tensor, gradients: Gradients) -> None:
    for bucket, cut, shares in documents.buckets_with_gradients(call, gradients, SMALLEST_BUCKET):
        unpacked = documents.Unpacked(bucket, call.u)
        results = {name: unpacked.zeros() for name in documents.named_rows(gradients)}
        backward(unpacked.of_call(cut), unpacked.gather(dy), shares._replace(**results))
        for name, rows in documents.named_rows(gradients).items():
            unpacked.scatter(results[name], rows)
