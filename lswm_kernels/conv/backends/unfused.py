"""`bias` and `activation` in torch, around a backend whose kernels do not have them."""

from collections.abc import Callable

from torch import Tensor

from lswm_kernels._core.tensors import cast
from lswm_kernels.conv.backends.contract import Call, Gradients, Sweeps
from lswm_kernels.conv.backends.torch_fft import THROUGH_ACTIVATION
from lswm_kernels.conv.reference import ACTIVATIONS


def is_needed(call: Call) -> bool:
    return call.bias is not None or call.activation is not None


def forward(sweep: Callable[[Call, Tensor], None], call: Call, y: Tensor) -> None:
    result = ACTIVATIONS[call.activation](_before_activation(sweep, call))
    y.copy_(result if call.post_gate is None else result * call.post_gate)


def backward(sweeps: Sweeps, call: Call, dy: Tensor, gradients: Gradients) -> None:
    if gradients.needs_output or call.activation is not None:
        a = _before_activation(sweeps.forward, call)
    if gradients.post_gate is not None:
        gradients.post_gate.copy_(ACTIVATIONS[call.activation](a) * dy)
    if not gradients.needs_g:
        return
    g = dy.to(call.kernel.dtype)
    g = (g if call.post_gate is None else g * call.post_gate).contiguous()
    if call.activation is not None:
        g = THROUGH_ACTIVATION[call.activation](g, a)
    if gradients.bias is not None:
        gradients.bias.copy_(g.sum((0, 2)))
    if gradients.needs_dz or gradients.needs_df:
        rows = gradients.u, gradients.pre_gate
        du, dpre_gate = wide = [x if x is None else g.new_empty(g.shape) for x in rows]
        linear = gradients._replace(u=du, pre_gate=dpre_gate, post_gate=None, bias=None)
        sweeps.backward(_linear(call), g, linear)
        for to, result in zip(rows, wide, strict=True):
            if to is not None and result is not None:
                to.copy_(result)


def _linear(call: Call) -> Call:
    """f ∗ z alone, with rows as wide as the taps, so that only the final results are rounded."""
    u, pre_gate = call.u.to(call.kernel.dtype), cast(call.pre_gate, call.kernel.dtype)
    return call._replace(u=u, pre_gate=pre_gate, post_gate=None, bias=None, activation=None)


def _before_activation(sweep: Callable[[Call, Tensor], None], call: Call) -> Tensor:
    sweep(_linear(call), a := call.kernel.new_empty(call.u.shape))
    return a if call.bias is None else a.add_(call.bias[:, None])
