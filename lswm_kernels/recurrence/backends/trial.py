"""The self-test's problem for a GPU's sweep: a few steps in which every term is large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends import passes, torch_loop
from lswm_kernels.recurrence.backends.contract import Backward, Forward, Sizes, empty_saved
from lswm_kernels.recurrence.reference import Control
from lswm_kernels.runtime.self_test import Trial

# Limits of the relative error. Sound kernels stay below a third of each.
_FP32_LIMIT = 2e-5
_EPSILONS = 3  # of the dtype to which a kernel rounds its operands
_TF32_EPSILON = 2**-9  # twice that of its 10 bits, since tensor cores truncate to them
_WIDEST_COMPARED = 256  # wider weights' gradients come from torch's products, and are sampled
_SHIFT = 1009
_PRECISE: Any = passes.WithPasses(torch_loop, torch.float64)  # type: ignore[arg-type]


class Form(NamedTuple):
    """What a kernel was compiled for."""

    backward: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype
    controlled: bool
    clipped: bool
    tf32: bool = False
    gains: bool = False
    reverses: bool = False


def trial(form: Form, sizes: Sizes, device: torch.device, sweep: Callable[[Any], Any]) -> Trial:
    """`sweep` takes a call of these sizes through the kernel."""
    call: Any = _random_forward(form, sizes)
    precise: Any = _in_float64(call)
    if form.backward:
        call, precise = _backwards(form, call, precise)
    exact = _solve(_PRECISE.backward if form.backward else _PRECISE.forward, precise)
    on_device = _moved(call, device)
    epsilon = _TF32_EPSILON if form.tf32 else torch.finfo(form.dtype).eps
    limits = dict.fromkeys(exact, max(_FP32_LIMIT, _EPSILONS * epsilon))
    if form.backward:  # torch's own products sum it, in TF32 if the user allows that
        limits["the weight's gradient"] = _EPSILONS * max(epsilon, _TF32_EPSILON)
    return Trial(lambda: _solve(sweep, on_device), exact, limits)


def of_inputs(
    dtype: torch.dtype,
    operands: torch.dtype,
    device: torch.device,
    both_ways: Callable[[Forward, Backward, Tensor], Tensor],
) -> Trial:
    """For a kernel that does the work of `passes.prepared_input` and `passes.finish_gradient`."""

    def solve(function: Any, width: int, place: Callable[[Any], Any]) -> dict[str, Tensor]:
        form = Form(False, operands, operands, controlled=True, clipped=False, reverses=True)
        call = _random_forward(form, Sizes(3, 5, 2, width))
        # Some steps are far below the limit, and some far above it.
        x = call.x.to(dtype) * call.x.new_tensor([[0.01], [0.1], [1], [10], [100]])
        scale, saved = call.bias.new_tensor([1.5, 0.7]), empty_saved(x, operands).zero_()
        gradient = _noise(1, *x.shape).to(operands)
        common: Any = {"input_scale": scale, "reversed_heads": 1, "lengths": call.lengths}
        forward = place(call._replace(x=x, saved=saved, **common))
        inputs = saved, call.weight, call.bias, call.state, call.state, call.control, gradient
        backward = place(Backward(*inputs, torch.full_like(x, torch.nan), x=x, **common))
        prepared = function(forward, backward, backward.dy)
        held = (forward.control == Control.HOLD.value)[..., None]
        return {
            f"x of width {width}": prepared.masked_fill(held, 0),
            f"dx of width {width}": backward.dx,
        }

    def by_passes(forward: Forward, backward: Backward, gradient: Tensor) -> Tensor:
        passes.finish_gradient(backward, gradient)
        return passes.prepared_input(forward)

    def results(*how: Any) -> dict[str, Tensor]:
        return solve(how[0], 7, how[1]) | solve(how[0], 136, how[1])

    exact = results(by_passes, _in_float64)
    limits = dict.fromkeys(exact, max(_FP32_LIMIT, _EPSILONS * torch.finfo(operands).eps))
    return Trial(lambda: results(both_ways, lambda call: _moved(call, device)), exact, limits)


def _moved(call: Any, device: torch.device) -> Any:
    tensors = {name: x.to(device) for name, x in call._asdict().items() if torch.is_tensor(x)}
    return call._replace(**tensors)


def _solve(sweep: Callable[[Any], Any], call: Forward | Backward) -> dict[str, Tensor]:
    """Outputs start as NaN, so that an element which is never written shows."""
    if isinstance(call, Backward):
        assert call.dy is not None
        dx = torch.full_like(call.dy, torch.nan)
        dstate, dweight, dbias = sweep(call._replace(dx=dx))
        if dweight.shape[-1] > _WIDEST_COMPARED:
            # A wrong delta spoils a whole row of this gradient, and a wrong operand a column.
            dweight = torch.stack([dweight[..., :8, :], dweight[..., :8].mT])
        names = ("x's", "the state's", "the weight's", "the bias's")
        gradients = zip(names, (dx, dstate, dweight, dbias), strict=True)
        return {f"{name} gradient": gradient for name, gradient in gradients}
    y = torch.full_like(call.x, torch.nan)
    records = empty_saved(y, y.dtype).fill_(torch.nan)
    state = sweep(call._replace(y=y, saved=records))
    fields = torch_loop.decoded(torch_loop.fields_of(records))
    if call.control is not None:  # of a held step, the backward uses only the state
        fields[:, :, 4:] *= (call.control != Control.HOLD.value)[..., None, None]
    return {"y": y, "the state": state, "what is saved for the backward": fields}


def _random_forward(form: Form, sizes: Sizes) -> Forward:
    """On the CPU, without its outputs."""
    rows, steps, heads, width = sizes
    x = _noise(1.5, rows, steps, heads * width).to(form.dtype)
    # The matrices are shifted copies of one another, since drawing them would take the longest.
    # They are rounded here, because the kernels round fp32 weights to the operands' dtype.
    entries = _noise(1.5 / width**0.5, width**2 + 6 * heads * _SHIFT).to(form.dtype)
    matrices = entries.to(form.weight_dtype).unfold(0, width**2, _SHIFT)[: 6 * heads]
    weight = matrices.contiguous().view(heads, 6, width, width)
    control = None
    if form.controlled:
        pattern = [Control.RUN, Control.RUN, Control.HOLD, Control.RUN, Control.RESET]
        places = torch.arange(rows, device="cpu")[:, None] + torch.arange(steps, device="cpu")
        control = torch.tensor(pattern, dtype=torch.uint8, device="cpu")[places % len(pattern)]
        x[control == Control.HOLD.value] = torch.nan
    bias, state = _noise(1, heads, 6, width), _noise(1.5, rows, 5, heads * width)
    call = Forward(x, weight, bias, state, control)
    if form.reverses:  # this moves the NaNs to where the last head meets them in a held step
        lengths = (steps - torch.arange(rows, device="cpu")) % (steps + 1)
        call = call._replace(reversed_heads=1, lengths=lengths)
        call = call._replace(x=passes.prepared_input(call))
    return call._replace(output_gain=bias.new_tensor(0.75) if form.gains else None)


def _backwards(form: Form, call: Forward, precise: Forward) -> tuple[Backward, Backward]:
    """The backward of each. Both read what the precise forward saves, in the kernel's dtype."""
    records, clip = empty_saved(call.x, form.dtype), 1.0 if form.clipped else None
    passes.forward(torch_loop.forward, precise._replace(saved=records))

    def backward(of: Forward) -> Backward:
        dy = of.x.unflatten(2, (of.sizes.heads, -1)).flip(3).flatten(2)
        inputs = records, of.weight, of.bias, of.state, of.state.flip(2), of.control, dy
        reversal: Any = {"reversed_heads": of.reversed_heads, "lengths": of.lengths}
        return Backward(*inputs, grad_clip=clip, output_gain=of.output_gain, **reversal)

    return backward(call), backward(precise)


def _noise(bound: float, *shape: int) -> Tensor:
    """Uniform. Each shape has its own seed, and the user's generator is left alone."""
    generator = torch.Generator("cpu").manual_seed(sum(shape) + len(shape))
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound, bound, generator=generator)


def _in_float64(call: Any) -> Any:
    fields = call._asdict().items()
    floats = {name: x for name, x in fields if torch.is_tensor(x) and x.is_floating_point()}
    return call._replace(**{name: x.double() for name, x in floats.items()})
