"""Launches csrc/cuda/decoder/conv_step.cu for the outputs, and then conv_tiles.cu."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lswm_kernels.conv.decoder import contract
from lswm_kernels.conv.decoder.contract import ConvStep, Inputs
from lswm_kernels.conv.decoder.filters import Filters
from lswm_kernels.conv.decoder.rings import Rings
from lswm_kernels.conv.stream import CHUNK
from lswm_kernels.runtime import ceil_div, cuda, devices, self_test

_BLOCK_POINTS = 4096  # a larger tile is transformed in pieces of this size
_TILE_BLOCKS_PER_SM = 2


@functools.cache
def kernels(dtype: torch.dtype, span: int) -> tuple[cuda.Kernel, cuda.Kernel]:
    """The tiles' kernel holds a transform for each size that the span needs."""
    element = (("ELEMENT", cuda.ELEMENTS[dtype]),)
    log_largest = min(span, _BLOCK_POINTS).bit_length() - 1
    sizes = ("LOG_LARGEST", log_largest), ("IN_PIECES", span > _BLOCK_POINTS)
    return (
        cuda.Kernel("cuda/decoder/conv_step.cu", "conv_step", element, 128),
        cuda.Kernel("cuda/decoder/conv_tiles.cu", "conv_tiles", sizes, 256, 38 * 1024),
    )


def step(inputs: Inputs, rings: Rings, filters: Filters) -> Tensor:
    dtype, device, span = inputs.u.dtype, inputs.u.device, rings.ring.shape[2]
    trial = functools.partial(_trial, dtype, min(span, 4 * _BLOCK_POINTS), device)
    self_test.require(device, kernels(dtype, span), cuda.compiler.version, trial)
    return _launch(inputs, rings, filters)


def _launch(inputs: Inputs, rings: Rings, filters: Filters) -> Tensor:
    device, (slots, channels, span) = inputs.u.device, rings.ring.shape
    outputs, tiles = kernels(inputs.u.dtype, span)
    arguments = ConvStep.of(inputs, rings, filters, channels)
    reached = torch.empty_like(rings.positions)
    cuda.launch(outputs, device, slots * ceil_div(channels, outputs.threads), arguments, reached)
    most_groups = slots * ceil_div(channels, max(1, _BLOCK_POINTS // span))
    blocks = min(most_groups, _TILE_BLOCKS_PER_SM * devices.limits_of(device).multiprocessors)
    scratch = rings.ring.new_empty(blocks, span) if span > _BLOCK_POINTS else None
    cuda.launch(tiles, device, blocks, arguments, reached, scratch)
    return arguments.y


def _trial(dtype: torch.dtype, span: int, device: torch.device) -> self_test.Trial:
    """One step from random rings. Each size of tile is due once to overwrite, and once to add."""
    sizes = [CHUNK << level for level in range((span // CHUNK).bit_length())]
    reached = [CHUNK, 7, *sizes, *(3 * size for size in sizes)]  # the first slot stands still
    slots, channels = len(reached), 3
    generator = torch.Generator("cpu").manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    positions = torch.tensor(reached, device="cpu") - 1
    rings = Rings(positions, normal(slots, CHUNK, channels), normal(slots, channels, span))
    filters = Filters.of(normal(channels, span + 1) / CHUNK**0.5, normal(channels), channels)
    u, pre_gate, post_gate = normal(3, slots, channels).to(dtype)
    inputs = Inputs(u, torch.arange(slots, device="cpu") != 0, pre_gate, post_gate)
    operands: Any = inputs, rings, filters

    def solve(place: Callable[[Tensor], Tensor], run: Callable[..., Tensor]) -> dict[str, Tensor]:
        placed = [type(each)(*map(place, each)) for each in operands]
        y, (after, chunk, ring) = run(*placed), placed[1]
        return {"y": y, "positions": after.to(ring.dtype), "chunk": chunk, "ring": ring}

    exact = solve(
        lambda x: x.double() if x.is_floating_point() else x.clone(),
        functools.partial(contract.step, backend="reference"),
    )
    limits = {"y": max(1e-5, torch.finfo(dtype).eps), "positions": 0, "chunk": 1e-5, "ring": 1e-5}
    return self_test.Trial(lambda: solve(lambda x: x.to(device, copy=True), _launch), exact, limits)
