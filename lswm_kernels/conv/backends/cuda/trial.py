"""The self-test's problems: for a set of kernels, small calls that use every part of them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lswm_kernels.conv.backends import torch_fft
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda.kernels import Framing, RowFormat, Transform
from lswm_kernels.conv.backends.cuda.plan import MAX_LENGTH
from lswm_kernels.runtime.self_test import Trial

_OPERANDS = [name for name in Gradients._fields if name != "bias"]
_FP32_LIMIT = 1e-5  # sound kernels stay below 1e-6; in 16 bits the limit is one epsilon


class Kernels(NamedTuple):
    """On a given GPU, this decides every kernel that one direction of a call launches."""

    backward: bool
    log_size: int
    rows: RowFormat


class _Geometry(NamedTuple):
    length: int
    taps: int
    reverse_taps: int
    windowed: bool = False  # the backward then leaves post_gate's gradient to the forward kernels
    second_document: int | None = None  # where it begins


def trial(kernels: Kernels, device: torch.device, sweep: Callable[..., None]) -> Trial:
    """`sweep` is the backend's forward or backward, held to the kernels' size of transform."""
    generator = torch.Generator("cpu").manual_seed(0)
    cases = [(*_random_call(kernels, each, generator), each) for each in _geometries(kernels)]

    def solve(sweep: Callable[..., None], place: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for call, dy, geometry in cases:
            operands = {name: place(getattr(call, name)) for name in _OPERANDS}
            placed: Any = call._replace(**operands)  # type: ignore[arg-type]
            outputs = _solve(sweep, placed, place(dy) if kernels.backward else None, geometry)
            results |= {f"{name} at length {geometry.length}": x for name, x in outputs.items()}
        return results

    def on_device(tensor: Tensor) -> Tensor:
        if kernels.rows.paired or tensor.dim() < 3:
            return tensor.to(device)
        return torch.nn.functional.pad(tensor, (1, 0)).to(device)[..., 1:]  # at an odd address

    exact = solve(torch_fft.backward if kernels.backward else torch_fft.forward, Tensor.double)
    rounding = max(_FP32_LIMIT, torch.finfo(kernels.rows.dtype).eps)
    limits = {name: rounding if x.dim() == 3 else _FP32_LIMIT for name, x in exact.items()}
    return Trial(lambda: solve(sweep, on_device), exact, limits)


def _solve(
    sweep: Callable[..., None], call: Call, dy: Tensor | None, geometry: _Geometry
) -> dict[str, Tensor]:
    def unwritten(like: Tensor) -> Tensor:
        return like.new_full(like.shape, torch.nan)

    if dy is None:
        sweep(call, y := unwritten(call.u))
        return {"y": y}
    wanted = [name for name in _OPERANDS if name != "post_gate" or not geometry.windowed]
    gradients = {name: unwritten(getattr(call, name)) for name in wanted}
    sweep(call, dy, Gradients._make(map(gradients.get, Gradients._fields)))
    return {f"the gradient of {name}": gradient for name, gradient in gradients.items()}


def _geometries(kernels: Kernels) -> Iterator[_Geometry]:
    """Rows and taps that the plan lays in the kernels' transform with the kernels' framing."""
    size, framing = 1 << kernels.log_size, kernels.rows.framing
    short = 2 if kernels.rows.paired else 1  # of a round length
    if framing in (Framing.HALF, Framing.PADDED):
        length = size - short * (framing == Framing.PADDED)
        yield _Geometry(length, length, length - 1)
    elif framing == Framing.DOCUMENT:
        yield _Geometry(size + size // 2 + 1, size, size - 1, second_document=size // 2 + 1)
    else:
        taps = size // 2, size // 4
        yield _Geometry(min(3 * size, MAX_LENGTH) - short, *taps, windowed=True)
        if framing == Framing.SLIDING and kernels.backward:  # a single window holds the whole row
            yield _Geometry(size + size // 2 - short, *taps)


def _random_call(
    kernels: Kernels, geometry: _Geometry, generator: torch.Generator
) -> tuple[Call, Tensor]:
    """On the CPU, with dy. Blocks are left part empty, and take several rows in turn."""
    log_size, rows, length = kernels.log_size, kernels.rows, geometry.length
    filters = Transform(log_size, log_size).teams + 1 if log_size < 17 else 1
    samples = 5 if log_size < 12 else 2 if log_size < 19 else 1
    channels = filters * (1 + rows.shared)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    u, pre_gate, post_gate, noise = normal(4, samples, channels, length)
    # With noise alone, skip's gradient would be a sum that nearly cancels.
    dy = noise + u * pre_gate * post_gate / length**0.5 * 4
    resets = None
    if geometry.second_document is not None:
        resets = (torch.arange(length, device="cpu") == geometry.second_document).expand(
            samples, -1
        )
    call = Call(
        u.to(rows.dtype),
        normal(filters, geometry.taps) / geometry.taps**0.5,
        normal(channels if rows.own_skips else filters),
        pre_gate.to(rows.dtype),
        post_gate.to(rows.dtype),
        normal(filters, geometry.reverse_taps) / geometry.taps**0.5,
        circular=rows.framing == Framing.CIRCULAR,
        resets=resets,
    )
    return call, dy.to(rows.dtype)
