"""Plans and launches the direct sums of csrc/cuda/conv/direct, for short filters.

A kernel is compiled for the layout of each tensor that it moves, and copies none.
"""

import functools
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from lswm_kernels._core.lengths import upload
from lswm_kernels.conv.backends.contract import Call, Gradients, is_channel_last
from lswm_kernels.conv.backends.cuda import kernels, trial
from lswm_kernels.conv.backends.cuda.arguments import ChannelTaps, bias_of
from lswm_kernels.conv.backends.cuda.kernels import Activation
from lswm_kernels.conv.backends.cuda.plan import Choice, Problem, best_parts
from lswm_kernels.runtime import ceil_div, cuda
from lswm_kernels.runtime.devices import GpuLimits

ALWAYS_FITS = 16  # taps in both kernels, in any dtype and on any GPU
CHANNELS, RUN, VECTOR_BYTES = 32, 16, 16  # as in tile.cuh
MOST_RUNS = 16  # a warp each, which leaves a thread 128 registers
MOST_CHANNELS = 2**18  # which bounds the scratch for their sums
MOST_TILES = 2**30  # of a channel; 32 bits count these
FORWARD_ROWS = ("u", "pre_gate", "post_gate", "y")
BACKWARD_ROWS = ("u", "pre_gate", "post_gate", "dy", "du", "dpre_gate", "dpost_gate")


class Layout(str, Enum):
    """See tile.cuh."""

    ABSENT = "kAbsent"
    CHANNEL_FIRST = "kChannelFirst"
    CHANNEL_FIRST_VECTORS = "kChannelFirstVectors"
    CHANNEL_LAST = "kChannelLast"
    CHANNEL_LAST_VECTORS = "kChannelLastVectors"

    @staticmethod
    def of(rows: Tensor | None) -> "Layout":
        if rows is None:
            return Layout.ABSENT
        last, strides = is_channel_last(rows), rows.stride()
        along, across = (1, 2) if last else (2, 1)
        steps = (strides[0] | strides[across] | rows.shape[along]) * rows.element_size()
        if strides[along] == 1 and (rows.data_ptr() | steps) % VECTOR_BYTES == 0:
            return Layout.CHANNEL_LAST_VECTORS if last else Layout.CHANNEL_FIRST_VECTORS
        return Layout.CHANNEL_LAST if last else Layout.CHANNEL_FIRST


class Strided(NamedTuple):
    data: Tensor | None = None
    sample_stride: int = 0
    channel_stride: int = 0
    position_stride: int = 0


class Tiling(NamedTuple):
    channels: int
    length: int
    items: int
    parts: int


class Variant(NamedTuple):
    """On a given GPU, this decides a kernel."""

    dtype: torch.dtype
    behind: int  # lags from 0 up, padded to whole chunks
    ahead: int  # lags below 0, likewise
    layouts: tuple[Layout, ...]  # of FORWARD_ROWS or BACKWARD_ROWS
    activation: Activation
    packed: bool
    sums_taps: bool = False
    sums_bias: bool = False

    @property
    def backward(self) -> bool:
        return len(self.layouts) == len(BACKWARD_ROWS)

    @property
    def chunk(self) -> int:
        return min(self.behind, 8)

    @property
    def present(self) -> dict[str, Layout]:
        named = zip(BACKWARD_ROWS if self.backward else FORWARD_ROWS, self.layouts, strict=True)
        return {name: layout for name, layout in named if layout != Layout.ABSENT}

    def cases(self, draw: trial.Draw) -> list[trial.Case]:
        """The self-test's. Its last tiles are part empty, and blocks take several in turn."""
        present, taps = self.present, (self.behind - 1, max(self.ahead - 1, 0))
        call, dy = draw((3, 40, 280), 20, *taps, self.dtype, self.activation, own_skips=True)
        for gate in ("pre_gate", "post_gate"):
            if gate not in present and f"d{gate}" not in present:
                call = call._replace(**{gate: None})  # type: ignore[arg-type]
        if self.packed:
            call = call._replace(resets=trial.resets_at(280, [1, 2, 127, 200], [], [128, 279]))
        wanted = [name for name in ("u", "pre_gate", "post_gate") if f"d{name}" in present]
        wanted += ["kernel", "skip", "reverse_kernel"] * self.sums_taps + ["bias"] * self.sums_bias
        return [trial.Case("direct", call, dy if self.backward else None, wanted)]

    def lay(self, name: str, rows: Tensor) -> Tensor:
        layout = self.present.get(name, Layout.CHANNEL_FIRST_VECTORS)
        last = layout in (Layout.CHANNEL_LAST, Layout.CHANNEL_LAST_VECTORS)
        rows = rows.mT.contiguous() if last else rows
        if layout in (Layout.CHANNEL_FIRST, Layout.CHANNEL_LAST):
            rows = trial.at_an_odd_address(rows)
        return rows.mT if last else rows


def cost(
    problem: Problem, shape: torch.Size, dtype: torch.dtype, limits: GpuLimits
) -> float | None:
    """As `Plan.cost` counts it; None unless the sums can take the call with any of its options."""
    samples, channels, length = shape
    behind, ahead = _padded_lags(problem.lookbehind, problem.lookahead)
    every = (Layout.CHANNEL_FIRST,) * len(BACKWARD_ROWS if problem.backward else FORWARD_ROWS)
    kernel = kernel_of(Variant(dtype, behind, ahead, every, Activation.SILU, True, True), limits)
    too_many = channels > MOST_CHANNELS or samples * ceil_div(length, 2 * RUN) > MOST_TILES
    if kernel is None or problem.circular or too_many:
        return None
    hop = _hop(kernel)
    tiles = samples * ceil_div(length, hop) + 0.5  # a block first loads its taps
    outputs = tiles * hop * ceil_div(channels, CHANNELS) * CHANNELS
    return outputs * (1.2 * (behind + ahead) + 8 + 12 * kernel.threads / (2 * hop))


def forward(call: Call, y: Tensor, choice: Choice) -> None:
    rows = call.u, call.pre_gate, call.post_gate, y
    kernel, blocks, tiling = _planned(call, rows, choice)
    cuda.launch(kernel, y.device, blocks, *_arguments(call, tiling, rows))


def backward(call: Call, dy: Tensor, gradients: Gradients, choice: Choice) -> None:
    rows = *gradients.rows_read(call), dy, gradients.u, gradients.pre_gate, gradients.post_gate
    kernel, blocks, tiling = _planned(
        call, rows, choice, gradients.needs_df, gradients.bias is not None
    )
    behind, ahead = _padded_lags(call.lookbehind, call.lookahead)
    sums = None
    if teams := int(dict(kernel.defines)["SUM_TEAMS"]):
        shape = tiling.parts * teams, ahead + behind + 1, tiling.channels
        sums = dy.new_empty(shape, dtype=torch.float32)
    cuda.launch(kernel, dy.device, blocks, *_arguments(call, tiling, rows), sums)
    if sums is None:
        return
    by_channel = sums.sum(0).T
    if gradients.bias is not None:
        gradients.bias.copy_(by_channel[:, -1])
    by_filter = by_channel
    if call.sharers > 1:
        by_filter = by_channel.unflatten(0, (-1, call.sharers)).sum(1)
    if gradients.kernel is not None:
        gradients.kernel.copy_(by_filter[:, ahead : ahead + call.lookbehind + 1])
    if gradients.reverse_kernel is not None:
        gradients.reverse_kernel.copy_(by_filter[:, ahead - call.lookahead : ahead].flip(1))
    if (dskip := gradients.skip) is not None:
        dskip.copy_((by_filter if len(dskip) == len(by_filter) else by_channel)[:, ahead])


def _padded_lags(lookbehind: int, lookahead: int) -> tuple[int, int]:
    chunk = 4 if lookbehind < 4 and lookahead <= 4 else 8
    return ceil_div(lookbehind + 1, chunk) * chunk, ceil_div(lookahead, chunk) * chunk


def _planned(
    call: Call, rows: tuple[Tensor | None, ...], choice: Choice, *sums: bool
) -> tuple[cuda.Kernel, int, Tiling]:
    """A kernel that has passed its self-test, its blocks, and their work."""
    u, lags = call.u, _padded_lags(call.lookbehind, call.lookahead)
    layouts, packed = tuple(map(Layout.of, rows)), call.resets is not None
    variant = Variant(u.dtype, *lags, layouts, Activation.of(call), packed, *sums)
    trial.require(u.device, variant)
    return _grid(variant, u.shape, choice.limits(u.device))


@functools.lru_cache(maxsize=4096)
def _grid(
    variant: Variant, shape: torch.Size, limits: GpuLimits
) -> tuple[cuda.Kernel, int, Tiling]:
    (samples, channels, length), kernel = shape, kernel_of(variant, limits)
    assert kernel is not None
    across, items = ceil_div(channels, CHANNELS), samples * ceil_div(length, _hop(kernel))
    wave = limits.multiprocessors * int(dict(kernel.defines)["RESIDENT_BLOCKS"])
    parts = best_parts(across, items, wave, 16, variant.backward)  # longer sums lose accuracy
    return kernel, across * parts, Tiling(channels, length, items, parts)


def _arguments(
    call: Call, tiling: Tiling, rows: tuple[Tensor | None, ...]
) -> tuple[cuda.kernel.Argument, ...]:
    documents = None
    if call.resets is not None:
        documents = upload(call.resets, call.u.device).cumsum(1, dtype=torch.int32).contiguous()
    strided = (Strided() if x is None else Strided(x, *x.stride()) for x in rows)
    return ChannelTaps.of(call), bias_of(call), documents, tiling, *strided


def _hop(kernel: cuda.Kernel) -> int:
    return RUN * int(dict(kernel.defines)["OWN_RUNS"])


@functools.lru_cache(maxsize=4096)
def kernel_of(variant: Variant, limits: GpuLimits) -> cuda.Kernel | None:
    """With the longest tile that fits a block; None if the filter is too long for any."""
    present, lags = variant.present, variant.behind + variant.ahead
    lead, trail = ceil_div(variant.behind, RUN), ceil_div(variant.ahead, RUN)
    stages = 1 + variant.backward + ("post_gate" in present)
    stages += "pre_gate" in present or "dpre_gate" in present
    if variant.backward:  # dz reads g the other way; g may read f ∗ z, and dpost_gate does
        if variant.activation in (Activation.SILU, Activation.GELU):
            lead = trail = lead + trail
        elif "dpost_gate" in present:
            lead = trail = max(lead, trail)
        else:
            lead, trail = trail, lead
    # Documents take more registers. In the backward, two blocks then share an SM only at 8 warps.
    registers = ((72, 96), (96, 128))[variant.backward][variant.packed]
    for own in (6 if registers == 128 and lead + trail <= 2 else 8, 4, 2):
        runs, chunks = lead + own + trail, lags // variant.chunk
        positions = runs * RUN
        plane, stage = (positions * size + VECTOR_BYTES for size in (4, variant.dtype.itemsize))
        shared = CHANNELS * (4 * lags + (1 + variant.backward) * plane + stages * stage)
        shared += 4 * positions * variant.packed
        if (
            runs > MOST_RUNS
            or shared > limits.shared_memory
            or (variant.backward and chunks > runs)
        ):
            continue
        names = BACKWARD_ROWS if variant.backward else FORWARD_ROWS
        macros: dict[str, int | str] = {
            "ELEMENT": cuda.ELEMENTS[variant.dtype],
            "ACTIVATION": variant.activation.value,
            "PACKED": variant.packed,
            "CHUNK": variant.chunk,
            "BEHIND": variant.behind,
            "AHEAD": variant.ahead,
            "LEAD_RUNS": lead,
            "OWN_RUNS": own,
            "SUM_TEAMS": min(runs // chunks, own) * (variant.sums_taps or variant.sums_bias),
            "RESIDENT_BLOCKS": kernels.resident_blocks(32 * runs, registers, shared, limits),
            **{f"{x.upper()}_LAYOUT": y.value for x, y in zip(names, variant.layouts, strict=True)},
        }
        name = "direct/backward" if variant.backward else "direct/forward"
        return kernels.specialised(name, macros, 32 * runs, shared)
    return None
