"""Buffers that a layer computes with but does not learn, and the rule for loading them.

A load changes a constant only where the checkpoint says so: by that entry, by an entry that an
earlier release wrote in its place, or by torch's `_metadata`. An absent entry alone says nothing,
since the checkpoint may be one shard, or only the parameters. That constant keeps its value and is
reported missing. Each operator's `migrations.py` says how its earlier checkpoints are read.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from lswm_kernels._core.compat import ExplainedKey, HookedModule, Load, without_torch_function

Entries = dict[str, Any]  # one module's part of a state_dict, without the prefix

_TWO_CAUSES = (
    "The missing keys include constants of an lswm_kernels layer, which are buffers. If the "
    "checkpoint is partial, such as one shard or only the parameters, pass strict=False: the layer "
    "keeps its own constants. Otherwise it is from an earlier release or from a layer with other "
    "options, so build the layer with the settings that it was saved with. "
)


class WithConstants(HookedModule):
    """A module whose constants are buffers, so that a checkpoint records them."""

    EARLIER_SETTINGS: ClassVar[str]  # for the error of a strict load: what earlier releases used

    def _constants(self) -> dict[str, Tensor | None]:
        """The buffers' values, as the module was built. None stands for no buffer."""
        return {}

    def _migrate(self, entries: Entries, metadata: dict[str, Any]) -> None:
        """Rewrites `entries` in today's format, as far as they and `metadata` leave no doubt."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot compile lswm_kernels' layers; use torch.export")

    def _register_constants(self, like: Tensor) -> None:
        for name, value in self._constants().items():
            buffer = None if value is None else value.to(like)
            if value is not None and like.is_meta:
                buffer = _OnMeta(value, like.dtype)
            self.register_buffer(name, buffer)

    def _built_constants(self) -> dict[str, Tensor]:
        """`_constants`, for the buffers that exist. A pickled module may have fewer."""
        return {
            name: value
            for name, value in self._constants().items()
            if value is not None and getattr(self, name) is not None
        }

    @torch.no_grad()
    def _reset_constants(self) -> None:
        for name, value in self._built_constants().items():
            getattr(self, name).copy_(value)

    @contextmanager
    def _converting(self) -> Iterator[None]:
        """Keeps the values through `to_empty`, since a loop over the parameters would miss them."""
        built = self._built_constants()
        before = {name: getattr(self, name) for name in built}
        yield
        for name, old in before.items():
            if (new := getattr(self, name)) is not old:
                new.copy_(built[name] if old.is_meta else old)

    @contextmanager
    def _loading(self, load: Load) -> Iterator[None]:
        state_dict, prefix, metadata, missing, errors = load
        keys = [key for key in state_dict if key.startswith(prefix)]
        entries = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        self._migrate(entries, metadata)
        state_dict.update({prefix + name: value for name, value in entries.items()})
        yield
        for name, value in self._built_constants().items():
            if (key := prefix + name) in missing:
                explanation = _TWO_CAUSES + self.EARLIER_SETTINGS
                missing[missing.index(key)] = ExplainedKey(key, explanation, errors)
            if entries and load.assigns and getattr(self, name).is_meta:
                like = next(iter(entries.values()))  # the constant follows the parameters
                setattr(self, name, value.to(like.device, like.dtype))


class _OnMeta(Tensor):
    """A constant on the meta device that keeps its value for `torch.empty_like`.

    That is how loaders such as transformers' allocate a buffer that their checkpoint lacks. Every
    other function sees an ordinary meta tensor.
    """

    _value: Tensor

    def __new__(cls, value: Tensor, dtype: torch.dtype) -> "_OnMeta":
        self = value.to("meta", dtype).as_subclass(cls)
        self._value = value
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _OnMeta, (self._value, self.dtype)

    def __deepcopy__(self, memo: object) -> "_OnMeta":
        return _OnMeta(self._value, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = without_torch_function(func, *args, **kwargs or {})
        return result.copy_(args[0]._value) if func is torch.empty_like and args else result


def constant(value: float | tuple[float, ...]) -> Tensor:
    """On the CPU whatever the default device is, since the meta device would lose the value."""
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def keep_stored_paths(classes: Mapping[str, type]) -> None:
    """Lets pickles find classes that have moved, by the paths under which a release stored them."""
    for path, kind in classes.items():
        module, _, name = path.rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, kind)
        if not issubclass(kind, nn.Module):
            torch.serialization.add_safe_globals([(kind, path)])
