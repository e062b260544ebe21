"""Runs a bidirectional layer, whose second cell reads each row reversed within its length."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lswm_kernels.recurrence.functional import Inputs, Options, Reversal, run
from lswm_kernels.recurrence.layers.cell import Cell, Run, is_bare
from lswm_kernels.recurrence.reference import control_of, in_reverse


class BothWays:
    """What all layers of one call share."""

    def __init__(
        self,
        options: Options,
        lengths: Tensor | None,
        padding: Tensor | None,
        resets: Tensor | None,
    ) -> None:
        self._options, self._lengths = options, lengths
        self._control = self._reverse_control = control_of(padding, resets)
        if resets is not None:
            # Read backward, a document begins one step after the first step of its successor.
            starts = nn.functional.pad(in_reverse(resets[..., None], lengths)[..., 0], (1, 0))[
                :, :-1
            ]
            self._reverse_control = control_of(padding, starts)

    def run(
        self, x: Tensor, cells: Sequence[Cell], states: Sequence[Tensor | None], gain: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns y [B, T, 2 · hidden] times `gain`, and each direction's final state."""
        forward = Run(self._options, states[0], self._control, gain)
        shares = self._reverse_control is self._control
        reversal = Reversal(self._lengths, half=shares)
        reverse = Run(self._options, states[1], self._reverse_control, gain, reversal)
        if shares:
            forward.shared = reverse.shared = sweep = SharedSweep(cells[1], x, reverse)
            y, final = cells[0](x, forward)
            reverse_y, reverse_final = sweep.second_result
            # A hook may replace a cell's half of y, or wait for that half's gradient.
            if all(map(is_bare, cells)):
                return sweep.y, final, reverse_final
        else:
            y, final = cells[0](x, forward)
            reverse_y, reverse_final = cells[1](x, reverse)
        return torch.cat([y, reverse_y], 2), final, reverse_final


class SharedSweep:
    """Runs two cells as the heads of one sweep, so that a GPU runs both at once.

    A cell's parameters are ready only during its call. So the first cell, when it joins, calls the
    second, and the sweep runs when the second joins.
    """

    y: Tensor  # of both
    first_result: tuple[Tensor, Tensor]
    second_result: tuple[Tensor, Tensor]

    def __init__(self, second_cell: Cell, second_x: Tensor, second_run: Run) -> None:
        self._second_cell, self._second_x, self._second_run = second_cell, second_x, second_run
        self._first: Inputs | None = None

    def join(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns y and the final state of the cell that gives these inputs."""
        if (first := self._first) is None:
            self._first = inputs
            self.second_result = self._second_cell(self._second_x, self._second_run)
            self._second_run.shared = None  # or a cycle would keep the tensors until a collection
            return self.first_result
        as_heads = torch.stack if first.weight.dim() == 3 else torch.cat
        states = [state for state in (first.state, inputs.state) if state is not None]
        # The two cells of a layer are built with one input scale, and it is not learned.
        both = first._replace(
            x=first.x if first.x is inputs.x else torch.cat([first.x, inputs.x], 2),
            weight=as_heads([first.weight, inputs.weight]),
            bias=as_heads([first.bias, inputs.bias]),
            state=torch.cat(states, 2) if states else None,
        )
        self.y, final = run(both, self._second_run.options, self._second_run.reversal)
        self.first_result, second = zip(self.y.chunk(2, 2), final.chunk(2, 2), strict=True)
        return second
