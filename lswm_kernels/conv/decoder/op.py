"""The op for one step of a convolution's slots. It changes the rings in place."""

from torch import Tensor

from lswm_kernels._core.decoder import without_paused
from lswm_kernels._core.ops import define
from lswm_kernels._core.tensors import cast, widened
from lswm_kernels.conv.decoder import rings
from lswm_kernels.conv.stream import gated


def _step(
    u: Tensor,
    positions: Tensor,
    chunk: Tensor,
    ring: Tensor,
    near: Tensor,
    taps: Tensor,
    spectra: Tensor,
    active: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    state = rings.Rings(positions, chunk, ring)
    y = rings.step(gated(widened(u), pre_gate), active, state, near, taps, backend)
    return cast(without_paused(gated(y, post_gate), active), u.dtype).contiguous()


def _fake(u: Tensor, *_: object) -> Tensor:
    return u.new_empty(u.shape)


step = define("conv_step", _step, _fake, mutates=["positions", "chunk", "ring"])
