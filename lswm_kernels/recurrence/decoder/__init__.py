"""`LSWM`'s decoder. A step is one op for the whole stack, and a prefill takes the usual sweep."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lswm_kernels._core.compat import buffers_of, has_forward_hooks
from lswm_kernels._core.decoder import Decoder
from lswm_kernels._core.decoder_weights import as_panels, copied, reading, weight_and_bias
from lswm_kernels._core.tensors import widened
from lswm_kernels.recurrence.decoder import op
from lswm_kernels.recurrence.decoder.contract import Stack, sweep
from lswm_kernels.recurrence.reference import control_of
from lswm_kernels.recurrence.state import state_dtype

if TYPE_CHECKING:
    from lswm_kernels.recurrence.layers import LSWM


class LSWMDecoder(Decoder):
    """`Stack` describes the buffers."""

    state: Tensor

    def __init__(self, layer: "LSWM", slots: int) -> None:
        if layer.bidirectional:
            raise RuntimeError(
                "a bidirectional layer has no decoder: it is not causal, "
                "so each output needs inputs that have not come yet"
            )
        with reading(layer):
            super().__init__(slots, layer.input_size, copied(layer.cells[0].bias))
            self.backend, self.parallel = layer.backend, layer.parallel
            self._take_weights(layer)
            shape = (slots, layer.num_layers, 5, layer.hidden_size)
            self._register_state(
                state=self.like.new_empty(shape, dtype=state_dtype(self.like.dtype))
            )
            self._reset(list(range(slots)))

    def _take_weights(self, layer: "LSWM") -> None:
        like, cells, width = self.like, layer.cells, layer.hidden_size // layer.heads
        if any(map(has_forward_hooks, cells)):  # a pruned weight is out of date until it is used
            layer(like.new_zeros(1, 1, layer.input_size))
        projection: Any = (None, None)
        if cells[0].projection is not None:
            projection = weight_and_bias(cells[0].projection, layer.input_size, like)
        self._register_weights(projection=projection[0], projection_bias=projection[1])

        def wide(tensor: Tensor | None, *default: float) -> Tensor:
            if tensor is None:
                return widened(torch.cat([like.new_full((1,), value) for value in default]))
            return widened(copied(tensor)).flatten()

        weight = torch.stack([copied(cell.weight).view(-1, 6, width, width) for cell in cells])
        self._register_weights(weight=weight, panels=as_panels(weight))
        bias = torch.stack([wide(cell.bias) + wide(cell.offset, 0) for cell in cells])
        factors = []
        for index, cell in enumerate(cells):
            gain = wide(layer.output_gain if cell is cells[-1] else None, 1)
            residual = wide(layer.residual if index else None, 0)
            factors.append(torch.cat([wide(cell.input_scale, 1, 0), gain, gain * residual]))
        self._register_weights(
            bias=bias.view(weight.shape[:-1]), factors=torch.stack(factors), wide=True
        )

    def _operands(self, x: Tensor) -> tuple[Tensor, ...]:
        """The projected x, and the fields of `Stack`."""
        own = buffers_of(self)
        if own["projection"] is not None:
            x = linear(x, own["projection"], own["projection_bias"])
        return x, own["state"], own["weight"], own["panels"], own["bias"], own["factors"]

    def _step(self, x_t: Tensor, active: Tensor | None) -> Tensor:
        return op.step(*self._operands(x_t), active, self.backend)

    def _prefill(
        self, x: Tensor, slots: list[int], lengths: list[int], padding: Tensor | None
    ) -> Tensor:
        index = self._index(slots)
        x, state, *weights = self._operands(x)
        chosen = Stack(state[index], *weights)
        y = sweep(x, chosen, control_of(padding, None), self.backend, self.parallel)
        state[index] = chosen.state
        return y

    def _reset(self, slots: list[int]) -> None:
        index = self._index(slots)
        self.state[:, :, :2].index_fill_(0, index, 0)  # h and c
        self.state[:, :, 2:].index_fill_(0, index, 1)

    def _copy(self, moves: dict[int, int]) -> None:
        self.state[self._index(moves)] = self.state[self._index(moves.values())]
