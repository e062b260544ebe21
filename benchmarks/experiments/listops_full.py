"""`listops` at the size of Fu et al. (arXiv 2302.06646), as HazyResearch/safari configures it."""

from functools import partial

from matplotlib.figure import Figure

from benchmarks.experiments import listops
from benchmarks.experiments.settings import Runs

SEEDS = 1
FULL = listops.Size(
    width=128, depth=8, examples=96_000, rows=50, steps=76_800, kernel_lr=5e-4, kernel_dropout=0.2
)

variants = partial(listops.variants, size=FULL)
tables = listops.tables


def figures(runs: Runs) -> dict[str, Figure]:
    return {"listops-full": listops.figures(runs)["listops"]}
