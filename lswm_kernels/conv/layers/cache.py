"""What a layer's `step` goes on from, and how the layer tells whether a cache is its own."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lswm_kernels._core.compat import assert_on_device, modules_of, tensors_of, write_count
from lswm_kernels._core.tensors import is_plain
from lswm_kernels.conv import migrations
from lswm_kernels.conv.stream import Stream


class ConvCache:
    """Where a layer stands in a batch of sequences. `prefill` and `step` return one.

    A cache never changes, so it can be continued any number of times. Only a layer with the weights
    that made it takes it. `torch.save` stores it and `torch.load` accepts it.
    """

    def __init__(self, streams: tuple[Stream, ...], origin: "Origin | None", rate: float) -> None:
        self.streams = streams  # one for each of the layer's convolutions
        self.origin = origin
        self.rate = rate

    @property
    def batch_size(self) -> int:
        return self.streams[0].batch_size

    def select(self, rows: Tensor | Sequence[int]) -> "ConvCache":
        """The cache of these rows of the batch, given as indices (repeats allowed) or as a mask."""
        return ConvCache(
            tuple(stream.select(rows) for stream in self.streams), self.origin, self.rate
        )

    def __repr__(self) -> str:
        return f"ConvCache(batch_size={self.batch_size})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the stamps, whose addresses mean nothing to another process."""
        return vars(self) | {"origin": self.origin and self.origin._replace(stamps=(), sample=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.unpickled_cache(state)
        vars(self).update(state)


FOREIGN_CACHE = (
    "cache was made with other weights: it comes from another layer, or this layer's weights have "
    "changed since, or an adapter was switched. Each layer needs its own cache, and a new prefill "
    "after any change."
)


class Origin(NamedTuple):
    """What made a cache. Stored caches hold it, so it may only gain fields that have defaults."""

    options: tuple[Any, ...]  # those that turn weights into taps
    checksums: tuple[Tensor, ...] | None  # of each weight; None if the weights could not be read
    # The optimisers' steps, and each weight's address, count of writes and first bytes. While
    # these and `sample` stand, the checksums are taken to hold.
    stamps: tuple[Any, ...]
    sample: Tensor | None = None  # on a GPU, a copy of the last 1-D weight
    adapters: str | None = None  # their settings; None in a cache from release 0.2


def checked_origin(
    earlier: Origin | None, options: tuple[Any, ...], feeders: Sequence[nn.Module]
) -> tuple[Origin, bool]:
    """The origin of a cache that `feeders` make now. It raises if that differs from `earlier`.

    Also returns whether the weights were compared, which needs their values both then and now.
    """
    modules = [module for feeder in feeders for module in modules_of(feeder)]
    weights, adapters = tensors_of(modules), _adapter_settings(modules)
    if earlier and (earlier.options != options or earlier.adapters not in (None, adapters)):
        raise ValueError(FOREIGN_CACHE)
    if not all(map(is_plain, weights)):  # offloaded, sharded or traced: there are no values to read
        return earlier or Origin(options, None, (), None, adapters), False
    if earlier and earlier.stamps == _stamps(weights):
        if earlier.sample is not None:  # an assertion, since an exception would need a wait
            assert_on_device((_sample(weights) == earlier.sample).all(), FOREIGN_CACHE)
        return earlier, True

    checksums = compared = tuple(map(_checksum, weights))
    if earlier and earlier.adapters is None:  # release 0.2 had no `squash` among the weights
        compared = tuple(each for each, x in zip(checksums, weights, strict=True) if x.dim())
    before = earlier.checksums if earlier else None
    if before is not None and not _all_equal(before, compared):
        raise ValueError(FOREIGN_CACHE)
    for weight in weights:
        _start_counting_writes(weight)
    stamps = () if None in map(write_count, weights) else _stamps(weights)
    sample = None if weights[-1].is_cpu else _sample(weights).clone()
    return Origin(options, checksums, stamps, sample, adapters), before is not None


def _stamps(weights: Sequence[Tensor]) -> tuple[Any, ...]:
    """Writes through `.data` go uncounted, but the first bytes show most. A GPU has `_sample`."""
    stamps: list[Any] = [_optimizer_steps().stamp()]
    for weight in weights:
        address, readable = weight.data_ptr(), weight.is_cpu and weight.is_contiguous()
        first_bytes = readable and ctypes.string_at(address, min(weight.nbytes, 1024))
        stamps += address, write_count(weight), first_bytes
    return tuple(stamps)


def _sample(weights: Sequence[Tensor]) -> Tensor:
    return _bits(([x for x in weights if x.dim() == 1] or weights)[-1].flatten())


def _start_counting_writes(weight: Tensor) -> None:
    """A tensor made in inference mode counts no writes, so it becomes an ordinary one, in place.

    torch refuses that while something else refers to the tensor. Each step then takes checksums.
    """
    if not weight.is_inference():
        return
    with torch.inference_mode(False), torch.no_grad(), contextlib.suppress(RuntimeError):
        twin = torch.empty(0, dtype=weight.dtype, device=weight.device)
        twin.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        if isinstance(weight, nn.Parameter):
            twin = nn.Parameter(twin, weight.requires_grad)
        vars(twin).update(vars(weight))
        torch.utils.swap_tensors(weight, twin)


def _bits(weight: Tensor) -> Tensor:
    """As integers, which add exactly on any device, and among which NaN equals itself."""
    return weight.contiguous().view(torch.int16 if weight.element_size() > 1 else torch.int8)


def _checksum(weight: Tensor) -> Tensor:
    """Each row's and each column's sum."""
    words = _bits(torch.atleast_2d(weight.detach()).flatten(1)).int()
    return torch.cat([words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)])


def _all_equal(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(torch.equal(a.to(b.device), b) for a, b in pairs)


_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _adapter_settings(modules: Sequence[nn.Module]) -> str:
    """The flags, names and factors in other libraries' modules, by which LoRA is switched."""
    foreign = [m for m in modules if not type(m).__module__.startswith(("torch.", "lswm_kernels."))]
    return "".join(
        _settings({k: v for k, v in vars(m).items() if k not in _ATTRIBUTES_OF_EVERY_MODULE})
        for m in foreign
    )


def _settings(value: object) -> str:
    """Integers and tensors are left out, since a module may count or record its calls."""
    if isinstance(value, (bool, float, str)):
        return f"{value},"
    if isinstance(value, dict):
        return "".join([f"{k}={found}" for k, v in value.items() if (found := _settings(v))])
    if isinstance(value, (list, tuple)):
        return "".join(map(_settings, value))
    return getattr(value, "__name__", "") if callable(value) else ""


class _OptimizerSteps:
    """Notices optimisers' steps, because the fused ones change weights without counting writes."""

    def __init__(self) -> None:
        self.stepped, self.count = False, 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.stepped = True  # counting here would make a compiled optimiser compile again

    def stamp(self) -> int:
        """It changes when any optimiser has stepped since the last call."""
        if self.stepped:
            self.stepped, self.count = False, self.count + 1
        return self.count


_optimizer_steps = functools.cache(_OptimizerSteps)  # only a program that generates gets the hook


torch.serialization.add_safe_globals([ConvCache, Origin])
