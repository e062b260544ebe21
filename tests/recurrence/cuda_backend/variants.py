"""Every way in which the plan lays out a head."""

import itertools
from dataclasses import dataclass, replace

import torch

from lswm_kernels.recurrence.backends.cuda import kernels, plan
from lswm_kernels.recurrence.backends.cuda.layouts import TF32, Precision
from lswm_kernels.runtime.devices import GpuLimits
from tests.harness.targets import resident_clusters


@dataclass(frozen=True)
class Variant:
    target: GpuLimits
    precision: Precision
    width: int
    rows: int  # of a job; more than a grid has seats take turns
    multiprocessors: int = 1  # so few that the rows share a team

    def __str__(self):
        dtype = str(self.precision).removeprefix("torch.")
        name = f"sm{self.target.arch}-{dtype}-width{self.width}-rows{self.rows}"
        return f"{name}-{self.layout.folder}{self.layout.blocks}"

    @property
    def dtype(self):
        return torch.float32 if self.precision == TF32 else self.precision

    @property
    def limits(self):
        return replace(self.target, multiprocessors=self.multiprocessors)

    @property
    def plan(self):
        blocks = plan.cluster_size(self.limits, self.precision, self.width)
        clusters = resident_clusters(self.limits, blocks) if blocks > 1 else 0
        return plan.plan(self.limits, self.precision, self.rows, 1, self.width, clusters)

    @property
    def layout(self):
        return self.plan.layout

    def sweep(self, backward, controlled=False, clipped=False, reverses=False):
        options = {"backward": backward, "controlled": controlled, "clipped": clipped}
        options["reverses"] = reverses
        return kernels.sweep(self.layout, self.target, **options)


def variants(target, dtypes):
    """One for each layout that the plan can choose for a single team."""
    found = {}
    for dtype in dtypes:
        for width in (32, 64, *range(128, plan.widest(target, dtype) + 1, 128)):
            sizes = {1, 18, *(width // features for features in (16, 32, 64))} - {0}
            for size, rows in itertools.product(sorted(sizes), (2, 4, 8, 16, 32)):
                variant = Variant(target, dtype, width, rows, min(size, target.multiprocessors))
                if width <= plan.widest(variant.limits, dtype) and variant.plan.jobs == 1:
                    found[variant.layout] = variant
    return list(found.values())
