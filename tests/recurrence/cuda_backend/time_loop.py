"""The machine code of a step. Run as a module, prints the table in docs/cuda.md."""

from torch import bfloat16, float32

from lswm_kernels.recurrence.backends.cuda import kernels, plan
from lswm_kernels.recurrence.backends.cuda.layouts import TF32
from lswm_kernels.runtime import ceil_div
from tests.harness.cuda_compile import compile_for, mix
from tests.harness.targets import H100, resident_clusters
from tests.recurrence.cuda_backend import traces
from tests.recurrence.cuda_backend.cycle_model import GRID_FENCE, Multiprocessor, l2_bytes

CYCLES_PER_MICROSECOND = 1755
NAMES = {bfloat16: "bf16", float32: "fp32", TF32: "TF32"}
CASES = [(bfloat16, 128, 32), (float32, 128, 32), (bfloat16, 256, 16), (bfloat16, 256, 128)]
CASES += [(bfloat16, 512, 16)]
CASES += [(bfloat16, 768, 16), (bfloat16, 1024, 16), (bfloat16, 1024, 128), (bfloat16, 2048, 16)]
CASES += [(TF32, 128, 32), (TF32, 1024, 128)]


def time_loop(kernel, target):
    """The smallest loop that holds every mma. With turns, it has a loop for each phase inside."""
    return min(
        compile_for(kernel, target).loops(), key=lambda loop: (-mix(loop)["HMMA"], len(loop))
    )


def account(dtype, width, rows):
    blocks = plan.cluster_size(H100, dtype, width)
    clusters = resident_clusters(H100, blocks) if blocks > 1 else 0
    chosen = plan.plan(H100, dtype, rows, 1, width, clusters)
    layout, waves = chosen.layout, ceil_div(chosen.jobs, chosen.teams)
    sweeps = [kernels.sweep(layout, H100, backward=b, controlled=False) for b in (False, True)]
    loops = [time_loop(kernel, H100) for kernel in sweeps]
    steps = [
        traces.of_grid(loop, chosen.turns) if layout.cooperative else traces.of_cluster(loop)
        for loop in loops
    ]
    occupancy, warps = chosen.rows_per_turn / layout.seats, layout.threads // 32
    cycles = waves * sum(Multiprocessor(step, warps, occupancy).cycles_per_lap() for step in steps)
    if layout.cooperative:
        cycles += waves * 2 * GRID_FENCE / chosen.ring(plan.MOST_STEPS)[1]
    moved = waves * warps * sum(l2_bytes(at, occupancy) for step in steps for at in step)
    return {
        "Case": f"{NAMES[dtype]}, width {width}, B = {rows}",
        "Teams × blocks": f"{chosen.teams} × {layout.blocks}",
        "Turns": str(chosen.turns),
        "Instructions": " + ".join(str(len(step)) for step in steps),
        "KB through L2, per SM": f"{moved / 1000:.0f}",
        "Cycles": f"{cycles:,.0f}",
        "µs": f"{cycles / CYCLES_PER_MICROSECOND:.1f}",
    }


def main():
    rows = [account(*case) for case in CASES]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
