"""How results of shape [B, H, L] lie in memory, so that what reads them need not copy them."""

from torch import Tensor


def is_channel_last(rows: Tensor) -> bool:
    """Whether `rows` lies like the transpose of a [B, L, H] tensor."""
    _, channel_stride, position_stride = rows.stride()
    return bool(position_stride != 1 and channel_stride == 1)


def empty_rows(like: Tensor, channel_major: bool, channel_last: bool = False) -> Tensor:
    """Laid out as [B, L, H] if `channel_last`, as [H, B, L] if `channel_major`, or as shaped."""
    batch, channels, length = shape = like.shape
    if channel_last:
        return like.new_empty_strided(shape, (length * channels, 1, channels))
    if channel_major:
        return like.new_empty_strided(shape, (length, batch * length, 1))
    return like.new_empty(shape)
