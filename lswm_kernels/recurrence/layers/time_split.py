"""`LSWM` on a DTensor that is split by time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial
from torch.nn.functional import dropout, pad

from lswm_kernels._core.lengths import padding_mask
from lswm_kernels._core.sharding import LayerShares
from lswm_kernels._core.stretches import Stretches
from lswm_kernels.recurrence.functional import Inputs, Options
from lswm_kernels.recurrence.integrations.time_split import over_time
from lswm_kernels.recurrence.layers.cell import Run
from lswm_kernels.recurrence.reference import control_of


class _Sweep(NamedTuple):
    """Takes a cell's inputs in place of `functional.run`."""

    stretches: Stretches
    options: Options
    reverse: bool

    def join(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return over_time(self.stretches, inputs, self.options, self.reverse)


def layers_over_time(
    layer: Any,
    options: Options,
    x: Tensor,
    initial: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As `LSWM._layers`. y is split as x is, and the final state only by rows."""
    shares = LayerShares(x, layer)
    stretches, y, initial = shares.over_time, shares.x, shares.own_rows(initial, axis=1)
    lengths, resets, padding = shares.own_rows(lengths), shares.own_rows(resets), None
    if lengths is not None:
        padding = padding_mask(lengths, stretches.length)
        y = y.masked_fill(padding[:, stretches.own, None], 0)
    controls = [control_of(padding, resets)]
    if layer.bidirectional:
        # Read backward, a document begins at the step before the first step of its successor.
        starts = resets if resets is None or padding is None else resets & ~padding
        controls.append(control_of(padding, None if starts is None else pad(starts, (0, 1))[:, 1:]))

    finals: list[Tensor] = []
    with shares.local_weights():
        for depth in range(layer.num_layers):
            gain = layer._gain() if depth == layer.num_layers - 1 else None
            dropped, outputs = dropout(y, layer.dropout, layer.training) if depth else y, []
            for direction, control in enumerate(controls):
                index = len(finals)
                run: Any = Run(options, None if initial is None else initial[index], control, gain)
                run.shared = _Sweep(stretches, options, reverse=direction == 1)
                output, final = layer.cells[index](dropped, run)
                outputs.append(output)
                finals.append(final)
            output = torch.cat(outputs, 2) if layer.bidirectional else outputs[0]
            y = layer._with_residual(output, y, gain) if depth else output

    like = torch.empty(len(finals), len(x), 5, layer.hidden_size, device="meta")
    parts = shares.whole(torch.stack(finals), shares.by_rows(1, Partial()), like)
    return shares.sequence(y), parts.redistribute(placements=shares.by_rows(1))
