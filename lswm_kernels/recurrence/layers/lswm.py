"""`LSWM`, which stands where `nn.LSTM` stands."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lswm_kernels._core.checks import (
    check_choice,
    check_count,
    check_layer_input,
    check_positive,
    check_probability,
    check_tensor,
)
from lswm_kernels._core.compat import stack
from lswm_kernels._core.constants import Entries, WithConstants, constant
from lswm_kernels._core.decoder import Decoder
from lswm_kernels._core.lengths import checked_lengths, padding_mask, upload
from lswm_kernels._core.tensors import is_split, widened
from lswm_kernels.recurrence import migrations
from lswm_kernels.recurrence.decoder import LSWMDecoder
from lswm_kernels.recurrence.functional import Options
from lswm_kernels.recurrence.layers.cell import Cell, Run, is_bare
from lswm_kernels.recurrence.layers.directions import BothWays
from lswm_kernels.recurrence.layers.init import INITS
from lswm_kernels.recurrence.layers.init import output_gain as default_output_gain
from lswm_kernels.recurrence.reference import DEFAULT_STATE, control_of
from lswm_kernels.recurrence.state import LSWMState, stacked, state_dtype, unstacked


class LSWM(WithConstants):
    """A stack of LSWM layers, which stands where `nn.LSTM` stands.

    For the plain stack of published cells, pass `init="published", residual=False,
    input_limit=None`.

    Args:
        input_size: the width of the input. If it is not `hidden_size`, a linear map comes first.
        hidden_size: the width of each layer and direction. It defaults to `input_size`.
        num_layers: as in `nn.LSTM`.
        heads: the number of independent cells that share `hidden_size`.
        bidirectional: as in `nn.LSTM`.
        dropout: applied in training to the input of every layer but the first.
        batch_first: input is [B, T, input_size]. Unlike in `nn.LSTM`, this is the default.
        init: "balanced" for a cell that passes a signal, "published" for the author's init, or
            "long_memory" for channels that remember up to 100,000 steps.
        residual: from the second layer on, add a layer's output to its input.
        input_limit: softly limit the RMS of each head's input to this. None turns the limit off.
        output_gain: a constant factor on `y` and on `state.h`. None leaves it to `init`.
        backend: as in `lswm`. This and the next three are attributes, and can change between calls.
        parallel: as in `lswm`.
        recompute: as in `lswm`.
        grad_clip: as in `lswm`.
        device: where to make the parameters.
        dtype: the parameters' dtype.
    """

    EARLIER_SETTINGS = migrations.EARLIER_SETTINGS
    output_gain: Tensor | None
    residual: Tensor | None  # the factor on a layer's input in the residual sum

    def __init__(
        self,
        input_size: int,
        hidden_size: int | None = None,
        num_layers: int = 1,
        *,
        heads: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        batch_first: bool = True,
        init: str = "balanced",
        residual: bool = True,
        input_limit: float | None = 0.7,
        output_gain: float | None = None,
        backend: str | None = None,
        parallel: bool | None = False,
        recompute: bool = False,
        grad_clip: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size = input_size if hidden_size is None else hidden_size
        check_count("input_size", input_size)
        check_count("hidden_size", hidden_size)
        check_count("num_layers", num_layers)
        check_count("heads", heads)
        if hidden_size % heads:
            raise ValueError(f"heads must divide hidden_size, {hidden_size}, got {heads}")
        check_probability("dropout", dropout)
        check_choice("init", init, INITS)
        check_choice("residual", residual, (True, False))
        check_positive("input_limit", input_limit)
        check_positive("output_gain", output_gain)
        if output_gain == math.inf:
            raise ValueError("output_gain must be finite, got inf")
        Options(backend, parallel, recompute, grad_clip).checked()

        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.heads, self.bidirectional = heads, bidirectional
        self.dropout, self.batch_first = dropout, batch_first
        self.backend, self.parallel = backend, parallel
        self.recompute, self.grad_clip = recompute, grad_clip

        self._residual = residual and num_layers > 1
        self._output_gain = default_output_gain(init) if output_gain is None else output_gain
        settings = (init, input_limit, self._output_gain != 1)
        directions = 2 if bidirectional else 1
        widths = [input_size] + [directions * hidden_size] * (num_layers - 1)
        # In the order of the state's first axis: by layer, then by direction.
        self.cells: Any = nn.ModuleList(
            Cell(width, hidden_size, heads, layer, *settings, device=device, dtype=dtype)
            for layer, width in enumerate(widths)
            for _ in range(directions)
        )
        self._register_constants(like=next(self.parameters()))

    def initial_state(self, batch_size: int) -> LSWMState:
        """The state that None stands for, with fields [layers · directions, B, hidden_size]."""
        check_count("batch_size", batch_size)
        like = next(itertools.chain(self.buffers(), self.parameters()))
        shape = (len(self.cells), batch_size, self.hidden_size)
        factory: dict[str, Any] = {"dtype": state_dtype(like.dtype), "device": like.device}
        return LSWMState(*[torch.full(shape, value, **factory) for value in DEFAULT_STATE])

    def decoder(self, slots: int) -> Decoder:
        """A `Decoder` for this many requests at once, with the weights that the layer has now."""
        return LSWMDecoder(self, slots)

    def reset_parameters(self) -> None:
        """Draws every parameter anew, and restores the features that the layer was built with."""
        self._reset_constants()
        for module in self.cells.modules():
            if isinstance(module, (Cell, nn.Linear)):
                module.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for `nn.LSTM` calls it."""

    def extra_repr(self) -> str:
        names = ("num_layers", "heads", "bidirectional", "dropout", "batch_first")
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.input_size}, {self.hidden_size}, {options}"

    def forward(
        self,
        x: Tensor | PackedSequence,
        state: Sequence[Tensor] | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, LSWMState]:
        """Runs every layer over a batch of sequences.

        Args:
            x: [B, T, input_size], or [T, B, input_size] without `batch_first`, or a
                `PackedSequence`. For one sequence [T, input_size], leave B out everywhere.
            state: an `LSWMState` with fields [layers · directions, B, hidden_size], or None.
            lengths: [B], as in `lswm`. With two directions, each row is reversed within its length.
            resets: [B, T] whatever `batch_first` is, as in `lswm`.

        Returns:
            The last layer's outputs, in x's layout and of width directions · hidden_size, and the
            final state.
        """
        if isinstance(x, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("a PackedSequence takes neither lengths nor resets; pad it first")
            return self._packed(x, state)
        if isinstance(x, Tensor) and x.dim() == 2:
            return self._unbatched(x, state, lengths, resets)
        check_tensor("x", x, (*("BT" if self.batch_first else "TB"), self.input_size))
        x = x if self.batch_first else x.transpose(0, 1)
        y, final = self._layers(x, *self._checked(x, state, lengths, resets))
        return y if self.batch_first else y.transpose(0, 1).contiguous(), self._unstacked(final)

    def _packed(
        self, x: PackedSequence, state: Sequence[Tensor] | None
    ) -> tuple[PackedSequence, LSWMState]:
        check_tensor("x", x.data, ("steps", self.input_size))
        # The rows stay sorted by length, so that the output packs exactly as the input did.
        padded, lengths = pad_packed_sequence(PackedSequence(x.data, x.batch_sizes), True)
        initial = self._stacked(state, padded, len(padded))
        if initial is not None and x.sorted_indices is not None:
            initial = initial[:, x.sorted_indices]
        y, final = self._layers(padded, initial, upload(lengths, padded.device), None)
        if x.unsorted_indices is not None:
            final = final[:, x.unsorted_indices]
        return x._replace(data=pack_padded_sequence(y, lengths, True).data), self._unstacked(final)

    def _unbatched(
        self, x: Tensor, state: Sequence[Tensor] | None, length: Any, resets: Tensor | None
    ) -> tuple[Tensor, LSWMState]:
        check_tensor("x", x, ("T", self.input_size))
        initial = None if state is None else self._stacked(state, x)[:, None]
        if length is not None:
            length = checked_lengths(torch.as_tensor(length).reshape(-1), 1, len(x), x.device)
        if resets is not None:
            check_tensor("resets", resets, (len(x),), (torch.bool,), x.device)
            resets = resets[None]
        y, final = self._layers(x[None], initial, length, resets)
        return y[0], self._unstacked(final[:, 0])

    def _stacked(self, state: Sequence[Tensor] | None, x: Tensor, *rows: int) -> Any:
        if state is None:
            return None
        cells = self.num_layers * (2 if self.bidirectional else 1)
        return stacked(state, (cells, *rows, self.hidden_size), x, self._gain())

    def _unstacked(self, final: Tensor) -> LSWMState:
        state, gain = unstacked(final), self._gain()
        return state if gain is None else LSWMState(state.h * gain, *state[1:])

    def _gain(self) -> Tensor | None:
        """As a plain scalar, which multiplies a DTensor or any dtype alike."""
        gain: Any = self.output_gain
        if gain is None:
            return None
        gain = widened(gain.to_local() if hasattr(gain, "device_mesh") else gain)
        # Autograd gets a copy, because DDP overwrites buffers at each call.
        return gain.clone() if torch.is_grad_enabled() else gain

    def _checked(
        self, x: Tensor, state: Any, lengths: Any, resets: Any
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The arguments as `_layers` takes them, for x [B, T, input_size]."""
        rows, steps, _ = x.shape
        try:
            initial = self._stacked(state, x, rows)
            if lengths is not None:
                lengths = checked_lengths(lengths, rows, steps, x.device)
            if resets is not None:
                check_tensor("resets", resets, (rows, steps), (torch.bool,), x.device)
        except (TypeError, ValueError) as error:
            check_layer_input("x", x, x.shape, self.cells[0].weight)  # the fault may be x's own
            if rows == steps or _batch_sizes(state, lengths, resets) != {steps}:
                raise
            raise ValueError(
                f"{error}. With batch_first={self.batch_first}, x has B = {rows} and T = {steps}; "
                f"if those are swapped, build the layer with batch_first={not self.batch_first}"
            ) from None
        return initial, lengths, resets

    def _layers(
        self, x: Tensor, initial: Tensor | None, lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """x [B, T, input_size] through every layer. States are stacked: [cells, B, 5, hidden]."""
        options = Options(self.backend, self.parallel, self.recompute, self.grad_clip).checked()
        if is_split(x, 1):
            from lswm_kernels.recurrence.layers.time_split import layers_over_time

            return layers_over_time(self, options, x, initial, lengths, resets)
        padding = None if lengths is None else padding_mask(lengths, x.shape[1])
        cells = tuple(self.cells)
        if padding is not None and not all(
            is_bare(c) and c.projection is None for c in cells[: 1 + self.bidirectional]
        ):
            # NaN there would reach the gradients of what precedes the kernel.
            x = x.masked_fill(padding[..., None], 0)
        if self.bidirectional:
            both_ways = BothWays(options, lengths, padding, resets)
        else:
            control = control_of(padding, resets)
        states = [None if initial is None else initial[index] for index in range(len(cells))]
        finals: list[Tensor] = []
        for layer in range(self.num_layers):
            y = nn.functional.dropout(x, self.dropout, self.training) if layer else x
            # The last layer's kernel multiplies h by the gain as it writes y.
            gain = self._gain() if layer == self.num_layers - 1 else None
            if self.bidirectional:
                pair = slice(2 * layer, 2 * layer + 2)
                y, *final = both_ways.run(y, cells[pair], states[pair], gain)
            else:
                y, *final = cells[layer](y, Run(options, states[layer], control, gain))
            finals += final
            x = self._with_residual(y, x, gain) if layer else y
        return x, stack(finals, 0) if len(finals) > 1 else finals[0][None]

    def _with_residual(self, y: Tensor, x: Tensor, gain: Tensor | None) -> Tensor:
        """y already carries the gain."""
        if (residual := self.residual) is None:
            return y
        # Either way autograd gets a copy of the buffer, as in `_gain`.
        factor = residual.clone() if gain is None else residual * gain
        return torch.addcmul(y, x, factor.to(y.dtype))

    def _constants(self) -> dict[str, Tensor | None]:
        return {
            "residual": constant(1) if self._residual else None,
            "output_gain": None if self._output_gain == 1 else constant(self._output_gain),
        }

    def _metadata_to_save(self) -> dict[str, Any]:
        off = [key for key, value in migrations.constants_of(self).items() if value is None]
        return {"version": migrations.VERSION, migrations.FEATURES_OFF: off}

    def _migrate(self, entries: Entries, metadata: dict[str, Any]) -> None:
        migrations.migrate_layer(self, entries, metadata)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.unpickled_layer(self)


def _batch_sizes(state: Any, lengths: Any, resets: Any) -> set[int]:
    """The values of B that these arguments were made for."""
    sizes: set[int] = set()
    if isinstance(state, (tuple, list)):
        sizes |= {field.shape[1] for field in state if getattr(field, "ndim", 0) == 3}
    for given in (lengths, resets):
        if isinstance(given, (list, tuple)) or getattr(given, "ndim", 0) > 0:
            sizes.add(len(given))
    return sizes
