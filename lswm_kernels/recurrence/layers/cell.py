"""One layer of `LSWM` in one direction: its parameters, and what happens to its input."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lswm_kernels._core.checks import check_layer_input
from lswm_kernels._core.compat import has_any_hooks
from lswm_kernels._core.constants import Entries, WithConstants, constant
from lswm_kernels._core.tensors import assign, widened
from lswm_kernels.recurrence import migrations
from lswm_kernels.recurrence.functional import Inputs, Options, Reversal, check_parameters, run
from lswm_kernels.recurrence.layers.init import bias_offset, initialise, input_gain

if TYPE_CHECKING:
    from lswm_kernels.recurrence.layers.directions import SharedSweep


class Run:
    """How one call of a layer runs one of its cells.

    This is not a tuple, because FSDP2 would cast the state inside one to the parameters' dtype.
    """

    def __init__(
        self,
        options: Options,
        state: Tensor | None,
        control: Tensor | None,
        output_gain: Tensor | None,
        reversal: Reversal | None = None,
    ) -> None:
        self.options, self.state, self.control = options, state, control
        self.output_gain, self.reversal = output_gain, reversal
        self.shared: SharedSweep | None = None  # if the other direction runs in the same sweep


class Cell(WithConstants):
    """`weight` and `bias + offset` are as `lswm` takes them."""

    EARLIER_SETTINGS = migrations.EARLIER_SETTINGS
    offset: Tensor | None
    input_scale: Tensor | None  # a gain and a limit; see `recurrence.input_scale`

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        heads: int,
        layer: int,
        init: str,
        input_limit: float | None,
        has_output_gain: bool,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.init, self._layer, self._input_limit = init, layer, input_limit
        self._has_output_gain = has_output_gain
        # The cell adds its input to its state, so the two need one width.
        same_width = input_size == hidden_size
        self.projection = None if same_width else nn.Linear(input_size, hidden_size, **factory)
        width = hidden_size // heads
        shape = (6, width) if heads == 1 else (heads, 6, width)
        self._bias_shape = torch.Size(shape)  # FSDP1 takes the parameter itself away between calls
        self.weight = nn.Parameter(torch.empty(*shape, width, **factory))
        self.bias = nn.Parameter(torch.empty(shape, **factory))
        self._register_constants(like=self.bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws whole tensors, since FSDP2's sharded ones cannot be filled a slice at a time."""
        parameters = (self.weight, self.bias)
        drawn = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in parameters]
        initialise(self.init, *drawn)
        for parameter, values in zip(parameters, drawn, strict=True):
            assign(parameter, values)
        self._reset_constants()

    def forward(self, x: Tensor, call: Run) -> tuple[Tensor, Tensor]:
        """Returns y and the final state, for x [B, T, input_size].

        The parameters are used only here, because pruning, offloading and sharding make them ready
        just for this call.
        """
        x, weight, bias, input_scale = self.operands(x)
        inputs = Inputs(x, weight, bias, call.state, call.control, input_scale, call.output_gain)
        if call.shared is not None:
            return call.shared.join(inputs)
        return run(inputs, call.options, call.reversal)

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The projected x, the weight, the bias with its offset, and the input scale."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if x.dtype != weight.dtype or x.device != weight.device:
            check_layer_input("x", x, x.shape, weight)
        if self.projection is not None:
            x = self.projection(x)
        check_parameters(weight, bias, x)
        if (offset := self.offset) is not None:
            bias = widened(bias) + offset  # 16 bits would round a small bias away
        scale = self.input_scale
        return x, weight, bias, None if scale is None else scale.flatten()

    def _constants(self) -> dict[str, Tensor | None]:
        # No limit is stored as 0, since an average of infinities is NaN.
        limit = self._input_limit or 0
        scale = (input_gain(self.init, self._layer), 0 if limit == torch.inf else limit)
        shape = (2, 1) if self._has_output_gain else (2,)  # see `migrations`
        return {
            "offset": bias_offset(self.init, self._bias_shape, self._layer),
            "input_scale": None if scale == (1, 0) else constant(scale).view(shape),
        }

    def _migrate(self, entries: Entries, metadata: dict[str, Any]) -> None:
        migrations.migrate_cell(self, entries)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.unpickled_cell(self)


def is_bare(cell: nn.Module) -> bool:
    """Whether nothing else sees or changes what goes into this cell and what comes out."""
    return type(cell) is Cell and not has_any_hooks(cell)
