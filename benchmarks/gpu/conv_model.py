"""Estimates the CUDA convolution's times on an H100 from its machine code. It needs no GPU.

    python -m benchmarks.gpu.conv_model [short] [long] [copy] [host]

The real launch code plans each call. A launch then takes the longest of three times: to issue its
instructions, to move its bytes to and from DRAM, and to move them to and from L2. Instructions are
counted as compiled, so both sides of each branch count. Only `host` is a measurement, of this CPU.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from lswm_kernels import fft_conv
from lswm_kernels.conv.backends.cuda import arguments, kernels
from lswm_kernels.runtime.cuda import Kernel, driver
from lswm_kernels.runtime.cuda.kernel import Parameters
from tests.conv.cuda_backend.dry_run import launches
from tests.harness.cuda_compile import compile_for
from tests.harness.gpu import emulate
from tests.harness.targets import H100

# None of these has been measured here. All are for one second.
INSTRUCTIONS = 0.7 * H100.multiprocessors * 128 * 1.755e9  # 70% of the schedulers' peak
DRAM_BYTES, L2_BYTES = 3.0e12, 5.5e12
LAUNCH_SECONDS = 2e-6  # that the GPU idles between two kernels
ELEMENT = 2  # bytes of bf16

Launch = tuple[Kernel, int, tuple[Any, ...]]
Shape = tuple[int, int, int]


class Work(NamedTuple):
    instructions: float
    dram: float
    l2_only: float = 0  # bytes that do not reach DRAM

    @property
    def seconds(self) -> float:
        memory = max(self.dram / DRAM_BYTES, (self.dram + self.l2_only) / L2_BYTES)
        return LAUNCH_SECONDS + max(self.instructions / INSTRUCTIONS, memory)


def instructions(kernel: Kernel, blocks: int, turns: float | None = None) -> float:
    """`turns` counts the passes through the kernel's main loop, by all blocks together."""
    compiled = compile_for(kernel, H100)
    whole = sum(each.opcode != "NOP" for each in compiled.instructions)
    loop = 0 if turns is None else max(map(len, compiled.loops()))
    return kernel.threads * (blocks * (whole - loop) + (turns or 0) * loop)


def row_bytes(operands: Any) -> int:
    """For each position, of the distinct tensors of rows among a launch's arguments."""

    def leaves(tree: Any) -> Iterator[torch.Tensor]:
        if hasattr(tree, "sample_stride"):
            yield from [] if tree.data is None else [tree.data]
        elif isinstance(tree, tuple):
            for branch in tree:
                yield from leaves(branch)

    return sum({id(rows): rows.element_size() for rows in leaves(operands)}.values())


def work(kernel: Kernel, blocks: int, given: tuple[Any, ...]) -> Work:
    name, macros = kernel.name.removeprefix("conv_"), dict(kernel.defines)
    if name.startswith("direct"):
        tiling = given[3]
        turns, hop = blocks / tiling.parts * tiling.items, 16 * int(macros["OWN_RUNS"])
        moved = turns * 32 * hop * row_bytes(given)
        return Work(
            instructions(kernel, blocks, turns), moved, moved * (kernel.threads / 2 / hop - 1)
        )
    if name == "pipeline":
        return pipeline_work(kernel, arguments.Pipeline(*given))
    if "LEVELS" in macros:  # an outer pass, whose rows' pieces stay in L2
        points = blocks << int(macros["TILE_LOG_SIZE"])
        dram, l2 = (row_bytes(given), 8) if "rows" in name else (4 + 8, 0)
        return Work(instructions(kernel, blocks), points * dram, points * l2)
    size = 1 << int(macros["LOG_SIZE"])
    points = kernel.threads << int(macros["LOG_POINTS"])  # of a block
    if "FRAMING" not in macros:  # the taps and their spectrum
        return Work(instructions(kernel, blocks), blocks * points * 16)
    *_, windows, filters, items, parts = given
    turns, spectra = blocks / parts.value * items.value, 1 + (name == "halves")
    code, f = instructions(kernel, blocks, turns), spectra * filters * size * 8
    if macros["FRAMING"] == kernels.Framing.WHOLE.value:
        return Work(code, f, turns * points * 24)
    owned = turns * points / size * windows.hop
    return Work(code, f + owned * row_bytes(given), turns * points * 4 * (1 + spectra))


def pipeline_work(kernel: Kernel, given: arguments.Pipeline) -> Work:
    """Its loop holds one task of each pass. Pieces that outnumber the tiles are counted apart."""
    macros, jobs = dict(kernel.defines), given.jobs.value
    pieces = 1 << int(macros["LEVELS"])
    size = pieces << kernels.LOG_PIECE
    tiles = size >> int(macros["TILE_LOG_SIZE"])
    rows = kernels.RowFormat(torch.float32, kernels.Framing.WHOLE)
    piece = kernels.on_chip("forward", kernels.LOG_PIECE, H100, rows)
    code = instructions(kernel, 0, jobs * tiles) + instructions(piece, 0, jobs * (pieces - tiles))
    f = jobs // given.items.value * size * 8
    return Work(code, f + jobs * size * row_bytes(given), jobs * size * 40)


def seconds(made: list[Launch]) -> float:
    return sum(work(*launch).seconds for launch in made)


def floor(shape: Shape, tensors: int) -> float:
    return shape[0] * shape[1] * shape[2] * tensors * ELEMENT / DRAM_BYTES


def short_filters() -> None:
    """The floor is one read or one write of each tensor. A copy counts as one of each."""
    shape = 8, 768, 8192
    print(f"Time over the DRAM floor, bf16 {list(shape)}: forward, backward, both")
    for taps, gated, activation, channel_last, plan in [
        (4, False, "silu", True, "direct"),
        (7, False, "silu", True, "direct"),
        (7, True, None, True, "direct"),
        (7, True, None, False, "direct"),
        (7, True, "gelu", True, "direct"),
        (7, True, None, True, "fft1024"),
    ]:
        options = {"gated": gated, "activation": activation, "channel_last": channel_last}
        inputs, times, floors = 1 + 2 * gated, [], []
        for backward in (False, True):
            made = launches(H100, shape, taps, **options, plan=plan, directions=[backward])
            moved = inputs * (1 + backward)
            copies = floor(shape, 2 * moved) * (channel_last and plan != "direct")
            times.append(seconds(made) + copies)
            floors.append(floor(shape, moved + 1))
        ratios = times[0] / floors[0], times[1] / floors[1], sum(times) / sum(floors)
        print(f"  K = {taps}, {options}, {plan}:", *(f"{ratio:.2f}" for ratio in ratios))


def long_rows() -> None:
    print("The gated bf16 forward with K = L: time over the DRAM floor, and launches")
    shapes = [(64, 768, 2**log) for log in (14, 15, 16, 18, 20)] + [(1, 256, 2**20)]
    for shape in shapes:
        for plan in (None, f"fft{2 * shape[2]}")[: 1 + (shape[2] > 2**14)]:
            made = launches(H100, shape, plan=plan, directions=[False])
            ratio = seconds(made) / floor(shape, 4)
            print(f"  {list(shape)}, {plan or 'as planned'}: {ratio:.2f}, {len(made)}")


def transposing_copy() -> None:
    """A transform holds one channel, so it would read a 32-byte sector for each value of x.mT."""
    copy, in_place = 2 * ELEMENT / DRAM_BYTES, 2 * (32 - ELEMENT) / L2_BYTES
    print(f"Reading x.mT in both directions, over copying it once: {in_place / copy:.1f}")


def host_time() -> None:
    """The kernels do not run, and the driver is not called: each launch ends with its arguments."""
    print("Host time of forward + backward, packed over unpacked, and the launches of each")
    for length in (1024, 4096, 16384):
        leaves = [
            torch.zeros(shape).requires_grad_() for shape in [(1, 8, length)] * 3 + [(8, length)]
        ]
        u, pre_gate, post_gate, kernel = leaves
        times, counts = [float("inf")] * 2, [0, 0]
        made: list[Parameters] = []

        def launch(kernel: Kernel, device: Any, blocks: int, given: Any, made: Any = made) -> None:
            made.append(Parameters(given))

        with emulate(), mock.patch.object(driver, "launch", launch):
            for turn in range(400):
                resets = torch.rand(1, length) < 0.01 if (packed := turn % 2) else None
                made.clear()
                start = time.perf_counter()
                y = fft_conv(u, kernel, pre_gate=pre_gate, post_gate=post_gate, resets=resets)
                torch.autograd.grad(y, leaves, u)
                times[packed], counts[packed] = (
                    min(times[packed], time.perf_counter() - start),
                    len(made),
                )
        print(f"  L = {length}: {times[1] / times[0]:.2f}, {counts[1]} and {counts[0]}")


def main() -> None:
    tables = {
        "short": short_filters,
        "long": long_rows,
        "copy": transposing_copy,
        "host": host_time,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    for name in parser.parse_args().tables or tables:
        if name not in tables:
            parser.error(f"there is no table {name!r}")
        tables[name]()


if __name__ == "__main__":
    main()
