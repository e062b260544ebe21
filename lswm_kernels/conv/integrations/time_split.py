"""The convolution over a sequence that several processes hold in stretches of time."""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.stretches import Stretches, even_sizes, own_slice
from lswm_kernels.conv.functional import fft_conv


def over_time(
    stretches: Stretches, u: Tensor, kernel: Tensor, skip: Tensor | None, **rest: Any
) -> Tensor:
    """`fft_conv` for this process's stretch of u and of the gates, with every other input whole.

    The processes trade time for channels, and back. y lies in memory as [H, B, L].
    """
    channels, filters, count = u.shape[1], len(kernel), stretches.count
    if channels < count:
        raise ValueError(
            f"a convolution that is split by time needs a channel for each of its {count} "
            f"processes, and has {channels}"
        )
    sharers = channels // filters
    if filters >= count:
        sizes = [each * sharers for each in even_sizes(filters, count)]
    else:
        sizes = even_sizes(channels, count)
    own = own_slice(sizes, stretches.rank)
    # Copies, so that the backward keeps only this process's taps.
    own_channels = torch.arange(own.start, own.stop, device=u.device)
    own_filters = (own_channels // sharers)[:: sharers if filters >= count else 1]

    def rows(stretch: Tensor | None) -> Any:
        if stretch is None:
            return None
        return stretches.join(stretch.transpose(0, 1), 2, 0, sizes).transpose(0, 1)

    def taps(whole: Tensor | None) -> Any:
        if whole is None:
            return None
        return whole.index_select(0, own_channels if len(whole) == channels else own_filters)

    rest |= {name: rows(rest.get(name)) for name in ("pre_gate", "post_gate")}
    rest |= {name: taps(rest.get(name)) for name in ("reverse_kernel", "bias")}
    rest["channel_major"] = True
    y = fft_conv(rows(u), taps(kernel), taps(skip), **rest)
    return stretches.split(y.transpose(0, 1), 2, 0, sizes).transpose(0, 1)
