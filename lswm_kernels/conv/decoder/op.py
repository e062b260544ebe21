"""The ops for one step of a convolution's slots. They change the rings in place."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, glu, linear

from lswm_kernels._core.decoder import without_paused
from lswm_kernels._core.decoder_kernels import check_operands, kernels_for, on_gpu
from lswm_kernels._core.ops import define
from lswm_kernels.conv.decoder import contract, cuda
from lswm_kernels.conv.decoder.contract import ConvStep, Inputs
from lswm_kernels.conv.decoder.filters import Filters
from lswm_kernels.conv.decoder.rings import Rings
from lswm_kernels.runtime import cpu
from lswm_kernels.runtime.structs import pack


class LongConvStep(NamedTuple):
    """As in csrc/common/decoder.h."""

    conv: ConvStep
    outputs: int
    panels: Tensor
    bias: Tensor


def _step(
    u: Tensor,
    positions: Tensor,
    chunk: Tensor,
    ring: Tensor,
    first_taps: Tensor,
    taps: Tensor,
    spectra: Tensor,
    active: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    check_operands(u, ring)
    inputs, kernels = Inputs(u, active, pre_gate, post_gate), kernels_for(backend, u)
    operands = inputs, Rings(positions, chunk, ring), Filters(first_taps, taps, spectra)
    if kernels == "cpu":
        arguments = ConvStep.of(*operands, u.shape[1])
        cpu.call("conv_step", pack(arguments), threaded=True)
        return arguments.y
    if kernels == "cuda":
        return on_gpu(cuda.step, contract.step, backend, *operands)
    return contract.step(*operands, backend)


def _long_conv_step(
    u: Tensor,
    positions: Tensor,
    chunk: Tensor,
    ring: Tensor,
    first_taps: Tensor,
    taps: Tensor,
    spectra: Tensor,
    weight: Tensor,
    panels: Tensor,
    bias: Tensor,
    active: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`step` and then `long_conv_output`, which the CPU runs as one kernel."""
    check_operands(u, ring, panels)
    rings, filters = Rings(positions, chunk, ring), Filters(first_taps, taps, spectra)
    if kernels_for(backend, u) != "cpu":
        y = _step(u, *rings, *filters, active, backend=backend)
        return without_paused(long_conv_output(y, weight, bias), active)
    outputs = bias.shape[0] // 2
    conv = ConvStep.of(Inputs(u, active), rings, filters, outputs)
    cpu.call("long_conv_step", pack(LongConvStep(conv, outputs, panels, bias)), threaded=True)
    return conv.y


def long_conv_output(y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What follows the convolution in `LongConv`."""
    return glu(linear(gelu(y), weight, bias))


def _fake_step(u: Tensor, *_: object) -> Tensor:
    return u.new_empty(u.shape)


def _fake_long_conv_step(u: Tensor, *rest: Tensor) -> Tensor:
    *_, bias, _active, _backend = rest
    return u.new_empty(u.shape[0], bias.shape[0] // 2)


step = define("conv_step", _step, _fake_step, mutates=Rings._fields)
long_conv_step = define(
    "long_conv_step", _long_conv_step, _fake_long_conv_step, mutates=Rings._fields
)
