"""Buffers that a module computes with, but does not learn."""

import abc
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class WithConstants(nn.Module, abc.ABC):
    """A module whose optional features are buffers, so that a checkpoint records them.

    A feature that is off has no buffer. It also has a neutral value, which turns it off in a module
    that has the buffer. A checkpoint without the feature, such as any from release 0.1, loads that
    value, and so gives the outputs that it gave.
    """

    NEUTRAL: ClassVar[dict[str, Any]]

    @abc.abstractmethod
    def _constants(self) -> dict[str, Tensor | None]:
        """The buffers' values, as the module was built."""

    @abc.abstractmethod
    def _is_stored(self, names: Collection[str]) -> bool:
        """Whether a checkpoint with these keys holds this module's parameters."""

    def _register_constants(self, like: Tensor) -> None:
        for name, value in self._constants().items():
            self.register_buffer(name, None if value is None else value.to(like))

    @torch.no_grad()
    def _reset_constants(self) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if name in self.NEUTRAL:
                buffer.copy_(self._constants()[name])  # type: ignore[arg-type]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if self._is_stored(own):
            like = next(value for name, value in own.items() if "bias" in name)
            for name, neutral in self.NEUTRAL.items():
                if name not in own and (buffer := getattr(self, name)) is not None:
                    filled = constant(neutral).to(like.device, like.dtype).expand(buffer.shape)
                    state_dict[prefix + name] = filled.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Fills the buffers after `to_empty`, since a loop over the parameters would miss them."""
        had_no_values = any(buffer.is_meta for buffer in self.buffers(recurse=False))
        super()._apply(fn, recurse)
        if had_no_values:
            self._reset_constants()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that was pickled whole by release 0.1 has every feature off."""
        for name in self.NEUTRAL:
            state["_buffers"].setdefault(name, None)
        super().__setstate__(state)


def constant(value: float | tuple[float, ...]) -> Tensor:
    """On the CPU whatever the default device is, since the meta device would lose the value."""
    return torch.tensor(value, dtype=torch.float64, device="cpu")
