"""`Decoder`: the interface that every decoder has, with its checks."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.checks import INTEGERS, check_count, check_tensor
from lswm_kernels._core.compat import HookedModule, buffers_of
from lswm_kernels._core.lengths import checked_lengths, padding_mask, refuse_capture, upload
from lswm_kernels._core.tensors import AUTOCAST_DTYPES, autocast_dtype, cast, without_autocast

Slots = Tensor | Sequence[int] | int | None


class Decoder(HookedModule):
    """Generates for a fixed number of slots, each of which holds one request. It is for inference.

    `layer.decoder(slots)` makes one, with a copy of the layer's weights. Its state starts empty,
    has fixed shapes and changes in place. `state_dict()` holds that state, and not the weights.
    """

    like: Tensor  # empty; it follows `to`, and so has the input's dtype and device

    def __init__(self, slots: int, input_size: int, like: Tensor) -> None:
        super().__init__()
        check_count("slots", slots)
        self.slots, self.input_size = int(slots), input_size
        self._wide: list[str] = []
        self._register_weights(like=like.new_empty(0))

    def forward(self, x_t: Tensor, active: Tensor | Sequence[bool] | None = None) -> Tensor:
        """Adds one position to each slot. It makes no host wait, and compiles as one graph.

        Args:
            x_t: [slots, D]
            active: [slots] booleans. Where false, a slot stands still and gives 0.

        Returns:
            What the layer gives at each slot's new position, [slots, D].
        """
        autocast = self._check_input("x_t", x_t, (self.slots, self.input_size))
        if active is not None:
            active = self._checked_active(active, x_t)
        if x_t.requires_grad:
            x_t = x_t.detach()
        if autocast is None:
            return self._step(x_t, active)
        return self._under_autocast(self._step, autocast, x_t, active)

    @torch.no_grad()
    def prefill(
        self, x: Tensor, lengths: Tensor | Sequence[int] | None = None, slots: Slots = None
    ) -> Tensor:
        """Adds many positions to some slots, after what they already hold.

        Args:
            x: [n, L, D], for any L.
            lengths: [n]. Each row takes only this many positions, and its later outputs are 0.
            slots: The n different slots that the rows go to. None means all, in order.

        Returns:
            The outputs, [n, L, D].
        """
        refuse_dtensor(x)
        chosen = self._checked_slots("slots", slots)
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"slots must all be different, got {chosen}")
        autocast = self._check_input("x", x, (len(chosen), "L", self.input_size))
        steps, padding = x.shape[1], None
        ends = [steps] * len(chosen)
        if lengths is not None:
            checked = checked_lengths(lengths, len(chosen), steps, torch.device("cpu"))
            ends, padding = checked.tolist(), padding_mask(upload(checked, x.device), steps)
            x = x.masked_fill(padding[..., None], 0)
        if autocast is None:
            y = self._prefill(x, chosen, ends, padding)
        else:
            y = self._under_autocast(self._prefill, autocast, x, chosen, ends, padding)
        return y if padding is None else y.masked_fill_(padding[..., None], 0)

    def reset(self, slots: Slots = None) -> None:
        """Empties slots, whatever they held. Give numbers, a mask, or None for all."""
        self._reset(self._checked_slots("slots", slots))

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Slot i takes what slot `rows[i]` held. Repeats are allowed, as in beam search."""
        sources = self._checked_slots("rows", rows, masks=False)
        if len(sources) != self.slots:
            raise ValueError(f"rows must have shape [{self.slots}], got [{len(sources)}]")
        if moves := {slot: source for slot, source in enumerate(sources) if slot != source}:
            self._copy(moves)

    def extra_repr(self) -> str:
        return f"{self.input_size}, slots={self.slots}"

    # What a subclass provides. The arguments have been checked.

    def _step(self, x_t: Tensor, active: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _prefill(
        self, x: Tensor, slots: list[int], lengths: list[int], padding: Tensor | None
    ) -> Tensor:
        """`padding` [n, L] is true past each row's length, where the outputs may be anything."""
        raise NotImplementedError

    def _reset(self, slots: list[int]) -> None:
        raise NotImplementedError

    def _copy(self, moves: dict[int, int]) -> None:
        """Each key's slot takes what its value's slot held."""
        raise NotImplementedError

    def _input_dtypes(self, own: torch.dtype) -> tuple[torch.dtype, ...]:
        return (own,)

    # What a subclass uses.

    def _register_state(self, **tensors: Tensor) -> None:
        self._wide += tensors
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def _register_weights(self, *, wide: bool = False, **tensors: Tensor | None) -> None:
        """Like the state, `wide` weights stay in fp32 when the module is cast to 16 bits."""
        self._wide += tensors if wide else ()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def _index(self, slots: Any) -> Tensor:
        """Slot numbers, on the state's device."""
        return upload(torch.tensor(list(slots), dtype=torch.int64, device="cpu"), self.like.device)

    @contextmanager
    def _converting(self) -> Iterator[None]:
        before = {name: getattr(self, name) for name in self._wide}
        yield
        for name, old in before.items():
            if old is not None:
                new = getattr(self, name)
                # `type` casts integers too.
                if new.dtype.itemsize < 4 or new.is_floating_point() != old.is_floating_point():
                    dtype = torch.float32 if old.is_floating_point() else old.dtype
                    setattr(self, name, old.to(new.device, dtype))

    def _under_autocast(
        self, run: Callable[..., Tensor], dtype: torch.dtype, x: Tensor, *arguments: Any
    ) -> Tensor:
        """Only the result takes autocast's dtype, so that no step has to cast the weights."""
        with without_autocast(x):
            return cast(run(cast(x, self.like.dtype), *arguments), dtype)

    def _check_input(self, name: str, x: Tensor, shape: Sequence[int | str]) -> torch.dtype | None:
        """Returns the dtype that autocast asks for, if any."""
        like = buffers_of(self)["like"]
        autocast = autocast_dtype(like)
        if not (isinstance(x, Tensor) and x.shape == shape and x.dtype == like.dtype):
            dtypes = AUTOCAST_DTYPES if autocast else self._input_dtypes(like.dtype)
            check_tensor(name, x, shape, dtypes)
        if x.device != like.device:
            raise ValueError(
                f"{name} must be on the decoder's device, {like.device}, got {x.device}"
            )
        return autocast

    def _checked_active(self, active: Any, x_t: Tensor) -> Tensor:
        if isinstance(active, (list, tuple)):
            active = torch.tensor(active, device="cpu")
        check_tensor("active", active, (self.slots,), (torch.bool,))
        return active if active.device == x_t.device else upload(active, x_t.device)

    def _checked_slots(self, name: str, slots: Any, masks: bool = True) -> list[int]:
        refuse_capture(self.like.device, "only a decoder's step can be, and not its other methods")
        if slots is None and masks:
            return list(range(self.slots))
        if not isinstance(slots, Tensor):
            try:
                empty = operator.length_hint(slots, 1) == 0
                slots = torch.tensor(slots, dtype=torch.int64 if empty else None, device="cpu")
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"{name} must be slot numbers, got {slots!r}") from None
        if masks and slots.dtype == torch.bool:
            check_tensor(name, slots, (self.slots,), (torch.bool,))
            return [slot for slot, chosen in enumerate(slots.tolist()) if chosen]
        check_tensor(name, torch.atleast_1d(slots), ("n",), INTEGERS)
        numbers = torch.atleast_1d(slots).tolist()
        for number in numbers:
            if not 0 <= number < self.slots:
                raise ValueError(f"{name} must be between 0 and {self.slots - 1}, got {number}")
        return numbers


def without_paused(y: Tensor, active: Tensor | None) -> Tensor:
    """y [slots, D], with zeros for the slots that stand still."""
    return y if active is None else y.where(active[:, None], 0)


def refuse_dtensor(prompt: Tensor) -> None:
    if hasattr(prompt, "device_mesh"):
        raise ValueError("a decoder's prefill cannot take a DTensor; give it `full_tensor()`")
