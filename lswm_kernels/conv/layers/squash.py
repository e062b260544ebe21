"""Squash. Its threshold is a buffer, since the same weights give other taps at another one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from lswm_kernels._core.compat import Load, write_count
from lswm_kernels._core.constants import WithConstants, constant
from lswm_kernels._core.tensors import is_plain
from lswm_kernels.conv import migrations
from lswm_kernels.conv.layers.options import ConvOptions


class Squashes(WithConstants):
    """The buffer `squash` decides, because some loaders set it without `load_state_dict`.

    `options.squash` is the host's copy. That copy saves several passes over the taps, and is used
    for as long as the buffer is known to agree with it.
    """

    EARLIER_SETTINGS = migrations.EARLIER_SETTINGS
    squash: Tensor
    _last_read: tuple[Tensor | None, int | None] = (None, None)  # the buffer, and its write count

    def __init__(self, options: ConvOptions, **factory: Any) -> None:
        super().__init__()
        self.options = options
        self._register_constants(like=torch.empty(0, **factory))
        self.read_squash()

    def squashed(self, taps: Tensor) -> Tensor:
        """Never `taps` itself: FSDP may free that parameter, and a cache must not follow it."""
        if self._host_knows_squash():
            # At a threshold of 0, softshrink would deny a gradient to taps that are exactly 0.
            return softshrink(taps, self.options.squash) if self.options.squash else taps.clone()
        threshold = self.squash.to(taps.dtype)
        removed = taps.detach().clamp(-threshold, threshold)
        return (taps - removed).masked_fill(removed.abs() < threshold, 0)

    def read_squash(self) -> None:
        """Brings `options.squash` up to date. It waits for a GPU."""
        buffer = self.squash
        if not is_plain(buffer):
            return
        value: Any = buffer.tolist()  # `item` would go to any tracer that is watching
        if value != _rounded(self.options.squash, buffer.dtype):
            # The shortest decimal that rounds to the buffer's value is what the user typed.
            decimals = (float(f"{value:.{digits}g}") for digits in range(1, 18))
            typed = next(
                (each for each in decimals if _rounded(each, buffer.dtype) == value), value
            )
            self.options = replace(self.options, squash=typed)
        self._last_read = (buffer, write_count(buffer))

    def _host_knows_squash(self) -> bool:
        buffer = self.squash
        if not is_plain(buffer):
            return False
        if buffer.is_cpu:
            self.read_squash()
            return True
        read, writes = self._last_read
        return buffer is read and writes is not None and writes == write_count(buffer)

    def _constants(self) -> dict[str, Tensor | None]:
        return {"squash": constant(self.options.squash)}

    def _reset_constants(self) -> None:
        super()._reset_constants()
        self.read_squash()

    @contextmanager
    def _converting(self) -> Iterator[None]:
        """Fills a new buffer from the host's copy, so that a cast loses no digits for good."""
        before = self.squash
        self.read_squash()
        with super()._converting():
            yield
        if self.squash is not before and is_plain(before):
            self.squash.copy_(constant(self.options.squash))
        self.read_squash()

    @contextmanager
    def _loading(self, load: Load) -> Iterator[None]:
        with super()._loading(load):
            yield
        self.read_squash()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.unpickled_kernel(self)
        self.read_squash()


def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").tolist()  # type: ignore[return-value]
