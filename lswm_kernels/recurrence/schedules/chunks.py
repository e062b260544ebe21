"""Runs chunks of a sequence side by side, as extra rows of one sweep.

The forward and the backward look alike from outside. Each hands a *carry* from step to step: the
state, or its gradient. Steps and chunks are counted in the order of travel, which for the backward
starts at the last step.
"""

import abc
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import Backend, Backward, Forward, Gradients
from lswm_kernels.recurrence.reference import DEFAULT_STATE, Control

Call = TypeVar("Call", Forward, Backward)


class Chunks(NamedTuple):
    """`number` chunks in every row. Chunk i begins at step `start + i · spacing`."""

    start: int
    number: int
    spacing: int


class Direction(abc.ABC, Generic[Call]):
    name: ClassVar[str]
    blank: ClassVar[tuple[float, ...]]  # the five fields of a carry about which nothing is known
    _inputs: ClassVar[tuple[str, ...]]
    _outputs: ClassVar[tuple[str, ...]]

    def __init__(self, backend: Backend, call: Call) -> None:
        self.backend = backend
        self.call: Call = call
        self.sizes = call.sizes
        self.dtype: torch.dtype = call.operand.dtype

    def run(self, chunks: Chunks, piece: range, carry: Tensor, write: bool = True) -> Tensor:
        """Takes carry [B, chunks, 5, D] through the steps `piece` of each chunk.

        With `write`, it also fills the outputs of those steps, over any that were there.
        """
        views = {
            name: self._view(tensor, chunks, piece)
            for name in self._inputs + (self._outputs if write else ())
            if (tensor := getattr(self.call, name)) is not None
        }
        # Rows and chunks do not always fold into one axis. Such an output is written as a copy.
        copied = [name for name in self._outputs if name in views and not _folds(views[name])]
        rows: dict[str, Any] = dict.fromkeys(self._outputs)
        for name, view in views.items():
            rows[name] = (view.new_empty(view.shape) if name in copied else view).flatten(0, 1)
        entering = self._reordered(carry).flatten(0, 1).contiguous()
        leaving = self._sweep(self.call._replace(**rows), entering, chunks, piece, write)
        for name in copied:
            views[name].copy_(rows[name].view(views[name].shape))
        return self._reordered(leaving.view(carry.shape))

    def held(self, chunks: Chunks, step: int) -> Tensor:
        """[B, chunks]: whether that step of each chunk is padding."""
        if self.call.control is None:
            return self.call.state.new_zeros(self.sizes.rows, chunks.number, dtype=torch.bool)
        control = self._view(self.call.control, chunks, range(step, step + 1))[:, :, 0]
        return self._reordered(control == Control.HOLD)

    def leading_padding(self) -> int:
        """How many steps pass before any row runs."""
        if self.call.control is None:
            return 0
        return int(self._reordered(self.call.control == Control.HOLD).all(0).cumprod(0).sum())

    def keeps_first_chunks(self, chunks: Chunks) -> bool:
        """Called when later chunks are rejected. False means that all must run again."""
        return True

    def _view(self, sequence: Tensor, chunks: Chunks, piece: range) -> Tensor:
        """[B, T, ...] -> [B, chunks, len(piece), ...], with the chunks in the order of time."""
        row, step, *rest = sequence.stride()
        return sequence.as_strided(
            (len(sequence), chunks.number, len(piece), *sequence.shape[2:]),
            (row, chunks.spacing * step, step, *rest),
            sequence.storage_offset() + self._earliest(chunks, piece) * step,
        )

    @abc.abstractmethod
    def _earliest(self, chunks: Chunks, piece: range) -> int:
        """The index in the sequence of the earliest step that these pieces hold."""

    @abc.abstractmethod
    def _reordered(self, tensor: Tensor) -> Tensor:
        """Axis 1 from the order of time into the order of travel, or back."""

    @abc.abstractmethod
    def _sweep(
        self, call: Call, carry: Tensor, chunks: Chunks, piece: range, write: bool
    ) -> Tensor: ...


def _folds(view: Tensor) -> bool:
    return 1 in view.shape[:2] or view.stride(0) == view.shape[1] * view.stride(1)


class ForwardInChunks(Direction[Forward]):
    name, blank = "forward", DEFAULT_STATE
    _inputs, _outputs = ("x", "control"), ("y", "saved")

    def _earliest(self, chunks: Chunks, piece: range) -> int:
        return chunks.start + piece.start

    def _reordered(self, tensor: Tensor) -> Tensor:
        return tensor

    def _sweep(
        self, call: Forward, carry: Tensor, chunks: Chunks, piece: range, write: bool
    ) -> Tensor:
        return self.backend.forward(call._replace(state=carry))


class BackwardInChunks(Direction[Backward]):
    name, blank = "backward", (0.0,) * 5
    _inputs, _outputs = ("saved", "control", "dy", "x"), ("dx",)

    def __init__(self, backend: Backend, call: Backward) -> None:
        super().__init__(backend, call)
        # Kept by piece, so that a piece which runs again replaces its earlier sums.
        self._sums: dict[Chunks, dict[range, Gradients]] = {}

    def keeps_first_chunks(self, chunks: Chunks) -> bool:
        # A sweep sums the weight gradients of all its chunks, the right ones and the wrong.
        del self._sums[chunks]
        return not self.call.parameter_gradients

    def gradients(self, dstate: Tensor) -> Gradients:
        total = Gradients(dstate)
        for pieces in self._sums.values():
            for sums in pieces.values():
                total = total.preceded_by(sums)
        return total._replace(state=dstate)

    def _earliest(self, chunks: Chunks, piece: range) -> int:
        return self.sizes.steps - chunks.start - (chunks.number - 1) * chunks.spacing - piece.stop

    def _reordered(self, tensor: Tensor) -> Tensor:
        return tensor.flip(1)

    def _sweep(
        self, call: Backward, carry: Tensor, chunks: Chunks, piece: range, write: bool
    ) -> Tensor:
        wanted, state = write and call.parameter_gradients, self._states_before(chunks, piece)
        call = call._replace(state=state, dstate=carry, parameter_gradients=wanted)
        gradients = self.backend.backward(call)
        if write:
            self._sums.setdefault(chunks, {})[piece] = gradients
        return gradients.state

    def _states_before(self, chunks: Chunks, piece: range) -> Tensor:
        """[B · chunks, 5, D]: the forward's state before each piece. The backward reads no h."""
        states = self.call.state[:, None].repeat(1, chunks.number, 1, 1)
        later, earliest = slice(None), self._earliest(chunks, piece)
        if earliest == 0:  # nothing was saved before step 0, where the call's own state is right
            if chunks.number == 1 or chunks.spacing == 0:
                return states.flatten(0, 1)
            later, chunks = slice(1, None), chunks._replace(number=chunks.number - 1)
        saved = self._view(self.call.saved, chunks, range(piece.stop, piece.stop + 1))[:, :, 0]
        states[:, later, 1:] = self.backend.saved_state(saved, self.sizes.heads, self.sizes.width)
        return states.flatten(0, 1)
