"""The recurrence over a sequence that several processes hold in stretches of time."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import pad

from lswm_kernels._core.stretches import Stretches, even_sizes, own_slice
from lswm_kernels.recurrence.functional import Inputs, Options, run
from lswm_kernels.recurrence.state import default_state, state_dtype

Sweep = Callable[[Inputs], tuple[Tensor, Tensor]]


def over_time(
    stretches: Stretches, inputs: Inputs, options: Options, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """`functional.run` for this process's stretch of x, with every other input whole.

    Returns the stretch of y, and this process's part of the final state: the parts add up to it.
    With `reverse`, the steps run from the last to the first.
    """

    def sweep(share: Inputs) -> tuple[Tensor, Tensor]:
        if not reverse:
            return run(share, options)
        control = None if share.control is None else share.control.flip(1)
        y, final = run(share._replace(x=share.x.flip(1), control=control), options)
        return y.flip(1), final

    def busy(units: int) -> float:
        """How many processes work on average, if each takes whole units; 0 if one gets none."""
        return units / -(-units // stretches.count) if units >= stretches.count else 0

    if stretches.count == 1:
        return sweep(inputs)
    x, weight, bias, state, control, *_ = inputs
    rows, heads, width = len(x), len(weight) if weight.dim() == 4 else 1, weight.shape[-1]
    state = default_state(x) if state is None else state
    if not (busy(heads) or busy(rows)):
        control = None if control is None else control[:, stretches.own]
        return _handing_on(stretches, sweep, inputs._replace(state=state, control=control), reverse)
    if busy(heads) >= busy(rows):
        counts = even_sizes(heads, stretches.count)
        own = own_slice(counts, stretches.rank)
        axis, sizes = 2, [count * width for count in counts]
        share = inputs._replace(weight=weight[own], bias=bias[own])
    else:
        axis, sizes = 0, even_sizes(rows, stretches.count)
        own = own_slice(sizes, stretches.rank)
        share = inputs._replace(control=None if control is None else control[own])
    before, size = sum(sizes[: stretches.rank]), sizes[stretches.rank]
    share = share._replace(
        x=stretches.join(x, 1, axis, sizes), state=state.narrow(axis, before, size)
    )
    y, final = sweep(share)
    final = pad(final, (0, 0) * (2 - axis) + (before, sum(sizes) - before - size))
    return stretches.split(y, 1, axis, sizes), final


def _handing_on(
    stretches: Stretches, sweep: Sweep, inputs: Inputs, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Each process waits for the state at the start of its stretch. This saves only memory."""
    step = -1 if reverse else 1
    earlier, later, ranks = stretches.rank - step, stretches.rank + step, range(stretches.count)
    assert inputs.state is not None
    if earlier in ranks:
        like = inputs.state.to(state_dtype(inputs.x.dtype))
        inputs = inputs._replace(state=stretches.receive(earlier, like, *inputs[:3]))
    y, final = sweep(inputs)
    if later in ranks:
        final, y = stretches.send(later, final, y)
    return y, final
