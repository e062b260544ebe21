"""The self-test's problem for a GPU's sweep: a few steps in which every term is large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends import saved, torch_loop
from lswm_kernels.recurrence.call import Backward, Control, Forward, Sizes, empty_saved
from lswm_kernels.runtime.self_test import Trial

# Limits of the relative error. Sound kernels stay below a quarter of each.
_FP32_LIMIT = 2e-5
_EPSILONS = 3  # of the dtype to which a kernel rounds its operands
_TF32_EPSILON = 2**-9  # twice that of its 10 bits, since tensor cores truncate to them


class Form(NamedTuple):
    """What a kernel was compiled for."""

    backward: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype
    controlled: bool
    clipped: bool
    tf32: bool = False


def trial(form: Form, sizes: Sizes, device: torch.device, sweep: Callable[[Any], Any]) -> Trial:
    """`sweep` takes a call of these sizes through the kernel."""
    call = _random_call(form, sizes)
    exact = _solve(torch_loop.backward if form.backward else torch_loop.forward, _in_float64(call))
    tensors: Any = {name: x.to(device) for name, x in call._asdict().items() if torch.is_tensor(x)}
    on_device = call._replace(**tensors)
    epsilon = _TF32_EPSILON if form.tf32 else torch.finfo(form.dtype).eps
    limits = dict.fromkeys(exact, max(_FP32_LIMIT, _EPSILONS * epsilon))
    if form.backward:  # torch's own products sum it, in TF32 if the user allows that
        limits["the weight's gradient"] = _EPSILONS * max(epsilon, _TF32_EPSILON)
    return Trial(lambda: _solve(sweep, on_device), exact, limits)


def _solve(sweep: Callable[[Any], Any], call: Forward | Backward) -> dict[str, Tensor]:
    """Outputs start as NaN, so that an element which is never written shows."""
    if isinstance(call, Backward):
        assert call.dy is not None
        dx = torch.full_like(call.dy, torch.nan)
        dstate, dweight, dbias = sweep(call._replace(dx=dx))
        names = ("x's", "the state's", "the weight's", "the bias's")
        gradients = zip(names, (dx, dstate, dweight, dbias), strict=True)
        return {f"{name} gradient": gradient for name, gradient in gradients}
    y = torch.full_like(call.x, torch.nan)
    records = empty_saved(y, y.dtype).fill_(torch.nan)
    state = sweep(call._replace(y=y, saved=records))
    fields = saved.decoded(saved.fields_of(records))
    if call.control is not None:  # of a held step, the backward uses only the state
        fields[:, :, 4:] *= (call.control != Control.HOLD.value)[..., None, None]
    return {"y": y, "the state": state, "what is saved for the backward": fields}


def _random_call(form: Form, sizes: Sizes) -> Forward | Backward:
    """On the CPU, without its outputs."""
    rows, steps, heads, width = sizes
    generator = torch.Generator("cpu").manual_seed(0)

    def uniform(bound: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(-bound, bound, generator=generator)

    x, dy = uniform(1.5, 2, rows, steps, heads * width).to(form.dtype)
    state, dstate = uniform(1.5, 2, rows, 5, heads * width)
    # Rounded here, since the kernels round fp32 weights to the operands' dtype.
    weight = uniform(1.5 / width**0.5, heads, 6, width, width).to(form.dtype).to(form.weight_dtype)
    bias, control = uniform(1, heads, 6, width), None
    if form.controlled:
        pattern = [Control.RUN, Control.RUN, Control.HOLD, Control.RUN, Control.RESET]
        places = torch.arange(rows, device="cpu")[:, None] + torch.arange(steps, device="cpu")
        control = torch.tensor(pattern, dtype=torch.uint8, device="cpu")[places % len(pattern)]
        x[control == Control.HOLD.value] = dy[control == Control.HOLD.value] = torch.nan
    if not form.backward:
        return Forward(x, weight, bias, state, control)
    records = empty_saved(x, x.dtype)
    torch_loop.forward(
        _in_float64(Forward(x, weight, bias, state, control))._replace(saved=records)
    )
    clip = 1.0 if form.clipped else None
    return Backward(records, weight, bias, state, dstate, control, dy, grad_clip=clip)


def _in_float64(call: Any) -> Any:
    """`saved` stays as it is, because its dtype says how it holds c."""
    floats = {
        n: x for n, x in call._asdict().items() if torch.is_tensor(x) and x.is_floating_point()
    }
    return call._replace(**{name: x.double() for name, x in floats.items() if name != "saved"})
