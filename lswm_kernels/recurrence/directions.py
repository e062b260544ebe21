"""Runs a bidirectional layer, whose second cell reads each row reversed within its length."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels.recurrence.call import control_of
from lswm_kernels.recurrence.cell import Cell
from lswm_kernels.recurrence.resolve import Options, run


class BothWays:
    """What all layers of one call share."""

    def __init__(
        self,
        options: Options,
        lengths: Tensor | None,
        padding: Tensor | None,
        resets: Tensor | None,
    ) -> None:
        self._options, self._order = options, None
        if lengths is not None and padding is not None:
            t = torch.arange(padding.shape[1], device=padding.device)
            self._order = torch.where(padding, t, lengths[:, None] - 1 - t)[..., None]
        self._control = self._reverse_control = control_of(padding, resets)
        if resets is not None:
            # Read backward, a document begins one step after the first step of its successor.
            starts = nn.functional.pad(self._reversed(resets[..., None])[..., 0], (1, 0))[:, :-1]
            self._reverse_control = control_of(padding, starts)

    def run(
        self, x: Tensor, cells: Sequence[Cell], states: Sequence[Tensor | None], gain: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns y [B, T, 2 · hidden] times `gain`, and each direction's final state."""
        inputs = (x, self._reversed(x))
        if self._reverse_control is self._control:
            results = self._in_one_sweep(inputs, cells, states, gain)
        else:
            controls = (self._control, self._reverse_control)
            results = [
                cell(x, partial(run, self._options, state, control, output_gain=gain))
                for cell, x, state, control in zip(cells, inputs, states, controls, strict=True)
            ]
        (y, final), (reverse_y, reverse_final) = results
        return torch.cat([y, self._reversed(reverse_y)], 2), final, reverse_final

    def _in_one_sweep(
        self, inputs: Sequence[Tensor], cells: Sequence[Cell], states: Any, gain: Tensor | None
    ) -> list[tuple[Tensor, Tensor]]:
        """The second cell's heads run beside the first's, so that a GPU runs both at once.

        A cell's parameters are ready only during its call, so one call is made inside the other.
        """
        results: list[tuple[Tensor, Tensor]] = []

        def call_second_cell(*first: Any) -> tuple[Tensor, Tensor]:
            def run_both(*second: Any) -> tuple[Tensor, Tensor]:
                xs, weights, biases, scales = zip(first, second, strict=True)
                # The two cells of a layer are built with one scale, and it is not learned.
                join, scale = torch.stack if weights[0].dim() == 3 else torch.cat, scales[0]
                state = None if states[0] is None else torch.cat(states, 2)
                operands = (torch.cat(xs, 2), join(weights), join(biases), scale)
                y, final = run(self._options, state, self._control, *operands, gain)
                first_half, second_half = zip(y.chunk(2, 2), final.chunk(2, 2), strict=True)
                results.append(first_half)
                return second_half

            results.append(cells[1](inputs[1], run_both))
            return results[0]

        return [cells[0](inputs[0], call_second_cell), results[1]]

    def _reversed(self, x: Tensor) -> Tensor:
        """x [B, T, D]. Padding stays where it is."""
        # `take_along_dim` would tie a traced program to one length.
        return x.flip(1) if self._order is None else x.gather(1, self._order.expand_as(x))
