"""Prints measured beside modelled times, and the value that each constant of the plans should have.

A probe measures a constant directly where that is possible. The others are fitted to the sweeps.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import records
from benchmarks.gpu.probes import Probes
from lswm_kernels import fft_conv, lswm
from lswm_kernels.conv.backends.cuda import plan as conv_plan
from lswm_kernels.recurrence import backends
from lswm_kernels.recurrence.backends.cuda import plan as cuda_plan
from lswm_kernels.recurrence.backends.triton import plan as triton_plan
from lswm_kernels.runtime import cuda
from tests.recurrence.cuda_backend import cycle_model, time_loop

BF16, FP32 = torch.bfloat16, torch.float32
_STEPS = 1024
_LANES = 128  # that an SM issues instructions to in a cycle
_TEAM = 32  # the blocks of a typical grid's team
FITTED = {
    cuda_plan: ("_CELL", "_PARKING", "_LOAD", "_SPLIT"),
    triton_plan: ("_SLICE_CYCLES", "_LOAD_CYCLES"),
}


class Sweep(NamedTuple):
    backend: str
    dtype: torch.dtype
    width: int
    rows: int


class Convolution(NamedTuple):
    length: int
    taps: int


SWEEPS = [Sweep("cuda", *case) for case in time_loop.CASES]
# Grids that differ in their features, turns, loads and dtype, so that the fit can tell these apart.
SWEEPS += [Sweep("cuda", BF16, *shape) for shape in ((640, 2), (1536, 2), (2048, 2), (1024, 32))]
SWEEPS += [
    Sweep("cuda", BF16, 768, 128),
    Sweep("cuda", FP32, 384, 16),
    Sweep("cuda", FP32, 768, 16),
]
SWEEPS += [Sweep("triton", BF16, 128, 32), Sweep("triton", BF16, 1024, 128)]
SWEEPS += [Sweep("triton", BF16, width, 16) for width in (512, 768, 1024, 2048)]
CONVOLUTIONS = [Convolution(2**n, 2**n) for n in (7, 9, 11, 12, 13, 17)] + [Convolution(2**17, 128)]
_SMOKE_SWEEPS = [
    Sweep("cuda", BF16, 32, 2),
    Sweep("cuda", FP32, 300, 2),
    Sweep("triton", BF16, 16, 2),
]
_SMOKE_CONVOLUTIONS = [Convolution(64, 64)]


class Constant(NamedTuple):
    module: ModuleType
    name: str
    measured: float | None
    method: str

    def row(self) -> list[str]:
        file = f"{self.module.__name__.replace('.', '/')}.py".removeprefix("lswm_kernels/")
        measured = "" if self.measured is None else f"{self.measured:,.1f}"
        return [
            f"`{self.name}`",
            f"{getattr(self.module, self.name):,}",
            measured,
            self.method,
            file,
        ]


class Timed(NamedTuple):
    """One step of a forward and a backward sweep, without the weights' gradients."""

    sweep: Sweep
    plan: str
    estimate: Callable[[], float] | None  # the plan's own, in cycles, from its module's constants
    cycles: float

    @property
    def module(self) -> ModuleType:
        return cuda_plan if self.sweep.backend == "cuda" else triton_plan


def probed(probes: Probes) -> Iterator[Constant]:
    yield Constant(time_loop, "CYCLES_PER_MICROSECOND", probes.hertz / 1e6, "a spinning kernel")
    yield Constant(cycle_model, "L2_TRIP", probes.l2_trip(), "dependent loads")
    rate, method = probes.l2_bytes(), "all SMs read the same operands"
    yield Constant(cycle_model, "L2_BYTES", rate, method)
    yield Constant(cuda_plan, "_L2_BYTES", rate, method)
    yield Constant(triton_plan, "_L2_BYTES_PER_CYCLE", rate, method)
    yield Constant(triton_plan, "_DRAM_BYTES_PER_CYCLE", probes.dram_bytes(), "a large copy")
    whole = probes.limits.multiprocessors
    team = min(_TEAM, whole)
    fence = probes.grid_fence()
    yield Constant(cycle_model, "GRID_FENCE", fence, "a block stores and fences")
    for blocks in dict.fromkeys((team, whole)):
        cycles = probes.grid_exchange(blocks, loads=False) - fence / 6
        method = f"{blocks} blocks store and poll: {cycles / probes.hertz * 1e6:.2f} µs"
        yield Constant(cycle_model, "GRID_EXCHANGE", cycles, method)
    cycles = 2 * probes.grid_exchange(team, loads=True)
    yield Constant(cuda_plan, "_WAITS", cycles, f"{team} blocks store, poll and load, twice")
    cycles = probes.triton_barrier(team) - 10 * team
    yield Constant(
        triton_plan, "_BARRIER_CYCLES", cycles, f"{team} programs meet, less 10 for each"
    )
    if cuda_plan.cluster_size(probes.limits, BF16, 256) == 4:
        yield Constant(cycle_model, "BETWEEN_SMS", probes.cluster_exchange(4), "a cluster of 4")


def planned(sweep: Sweep, probes: Probes) -> tuple[str, Callable[[], float] | None]:
    """The name of the estimate's plan, and its estimate. A block or a cluster is chosen by rule."""
    limits, (backend, dtype, width, rows) = probes.limits, sweep
    if backend == "triton":
        arithmetic = "fp32" if dtype == FP32 else "16-bit"
        tiling = triton_plan.plan(limits, arithmetic, rows, 1, width).tiling
        return tiling.name, lambda: 2 * triton_plan._cycles(limits, tiling, rows, 1, width)
    blocks = cuda_plan.cluster_size(limits, dtype, width)
    clusters = cuda.resident_clusters(blocks, probes.device) if blocks > 1 else 0
    plan = cuda_plan.plan(limits, dtype, rows, 1, width, clusters)
    name = f"{plan.name}, {plan.turns} turns" if plan.turns > 1 else plan.name
    return name, (lambda: 2 * cuda_plan.cycles(limits, plan)) if plan.layout.cooperative else None


def sweeps_of(sweep: Sweep, device: torch.device, most_steps: int) -> Callable[[int], object]:
    randn = partial(torch.randn, device=device, dtype=sweep.dtype)
    weight, bias = (
        randn(6, sweep.width, sweep.width) / (3 * sweep.width) ** 0.5,
        randn(6, sweep.width),
    )
    inputs = randn(sweep.rows, most_steps, sweep.width)

    def run(steps: int) -> None:
        x = inputs[:, :steps].requires_grad_()
        y, _ = lswm(x, weight, bias, backend=sweep.backend)
        torch.autograd.grad(y, x, x.detach())

    return run


def convolutions_of(
    case: Convolution, device: torch.device, most_rows: int, filters: int
) -> Callable[[int], object]:
    u, *gates = torch.randn(3, most_rows, filters, case.length, device=device, dtype=BF16)
    kernel = torch.randn(filters, case.taps, device=device) / case.taps**0.5

    def run(rows: int) -> None:
        pre_gate, post_gate = (gate[:rows] for gate in gates)
        fft_conv(u[:rows], kernel, pre_gate=pre_gate, post_gate=post_gate, backend="cuda")

    return run


def point_cost(case: Convolution, probes: Probes) -> list[str]:
    """A row of the table of `_point_cost`. The taps' own transform is left out."""
    filters = 2 if probes.smoke else 768
    rows = 2 if probes.smoke else max(4, 2**18 // case.length)
    problem = conv_plan.Problem(rows, filters, case.length, case.taps - 1, 0, False, False)
    plan = conv_plan.make_plan(problem, probes.limits)
    cycles = probes.cycles_each(convolutions_of(case, probes.device, 2 * rows, filters), rows)
    points = filters * plan.windows.per_row << plan.log_size
    measured = cycles * probes.limits.multiprocessors * _LANES / points
    modelled = conv_plan._point_cost(plan.log_size, plan.framing, plan.form)
    form = f"2^{plan.log_size} points, {plan.framing.name.lower()}, {plan.form.value}"
    return [f"L = {case.length}, K = {case.taps}", form, f"{modelled:.0f}", f"{measured:.0f}"]


def fitted(module: ModuleType, known: Sequence[Constant], timed: Sequence[Timed]) -> list[Constant]:
    """Least squares on the logarithms, with the probes' values in place of the module's own."""
    names = FITTED[module]
    fixed = {each.name: each.measured for each in known if each.module is module}
    cases = [each for each in timed if each.module is module and each.estimate]

    def misses(logarithms: np.ndarray) -> np.ndarray:
        with mock.patch.multiple(
            module, **fixed, **dict(zip(names, np.exp(logarithms), strict=True))
        ):
            return np.log([case.estimate() / case.cycles for case in cases])

    logarithms, nudge = np.log([getattr(module, name) for name in names]), 1e-4
    for _ in range(100):
        now = misses(logarithms)
        slopes = np.stack([misses(logarithms + nudge * x) - now for x in np.eye(len(names))], 1)
        logarithms -= np.linalg.lstsq(slopes / nudge, now, rcond=1e-4)[0].clip(-0.1, 0.1)
    worst = np.expm1(np.abs(misses(logarithms)).max(initial=0))
    method = f"fitted to {len(cases)} sweeps, the worst of which is then {worst:.0%} off"
    return [
        Constant(module, name, *((value, method) if slope.any() else (None, "no sweep shows it")))
        for name, value, slope in zip(names, np.exp(logarithms), slopes.T, strict=True)
    ]


def sweep_row(timed: Timed, probes: Probes) -> list[str]:
    backend, dtype, width, rows = timed.sweep
    replayed, on_h100 = "", (probes.limits.arch, probes.limits.multiprocessors) == (90, 132)
    if on_h100 and backend == "cuda" and (dtype, width, rows) in time_loop.CASES:
        replayed = time_loop.account(dtype, width, rows)["Cycles"]
    case = f"{backend}, {str(dtype).removeprefix('torch.')}, width {width}, B = {rows}"
    estimate = f"{timed.estimate():,.0f}" if timed.estimate else ""
    microseconds = timed.cycles / probes.hertz * 1e6
    return [case, timed.plan, estimate, replayed, f"{timed.cycles:,.0f}", f"{microseconds:.2f}"]


def print_table(title: str, header: list[str], rows: Iterator[list[str]]) -> None:
    """Row by row, so that a kernel's fault loses only what follows it."""
    print(f"{title}\n\n{records.table(header, [])}", end="")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile", type=int, nargs=2, metavar=("I", "N"), help="only share I of N"
    )
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    device, smoke = torch.device("cuda", torch.cuda.current_device()), arguments.smoke
    torch.set_float32_matmul_precision("highest")
    convolutions = _SMOKE_CONVOLUTIONS if smoke else CONVOLUTIONS
    sweeps = [
        sweep
        for sweep in (_SMOKE_SWEEPS if smoke else SWEEPS)
        if not backends.BACKENDS[sweep.backend].unsupported(device, sweep.dtype, sweep.width)
    ]
    if arguments.compile:
        share = slice(arguments.compile[0], None, arguments.compile[1])
        for sweep in sweeps[share]:
            sweeps_of(sweep, device, 2)(2)
        for case in convolutions[share]:
            convolutions_of(case, device, 4, 2)(4)
        return

    probes, known, timed = Probes(device, smoke), [], []
    header = ["Constant", "Now", "Measured", "By", "File"]

    def constant_rows() -> Iterator[list[str]]:
        for constant in probed(probes):
            known.append(constant)
            yield constant.row()

    def sweep_rows() -> Iterator[list[str]]:
        for sweep in sweeps:
            run = sweeps_of(sweep, device, 4 if smoke else 2 * _STEPS)
            timed.append(Timed(sweep, *planned(sweep, probes), probes.cycles_each(run, _STEPS)))
            yield sweep_row(timed[-1], probes)

    print_table("In cycles, or in bytes a cycle for one SM:", header, constant_rows())
    print_table(
        "The cycles of a step, forward + backward, without the weights' gradients:",
        ["Case", "Plan", "The plan's estimate", "The replayed model", "Measured", "Measured µs"],
        sweep_rows(),
    )
    print_table(
        "`_point_cost` in conv/backends/cuda/plan.py, from the gated bf16 forward:",
        ["Case", "Transform", "Now", "Measured"],
        (point_cost(case, probes) for case in convolutions),
    )
    fits = (constant.row() for module in FITTED for constant in fitted(module, known, timed))
    print_table("With the probes' constants, the sweeps give these:", header, fits)


if __name__ == "__main__":
    main()
