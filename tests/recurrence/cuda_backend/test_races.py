"""The executor notices the loss of any one wait in a kernel's compiled code."""

import re

import pytest
from torch import bfloat16, float32

from tests.harness.gpu import ExecutionError, emulate
from tests.harness.targets import A100, H100
from tests.recurrence.cuda_backend.variants import Variant
from tests.recurrence.problems import Backend, random_problem

pytestmark = pytest.mark.emulated

BLOCK, GRID = Variant(H100, bfloat16, 32, 4), Variant(A100, bfloat16, 256, 8, 8)
WAIT = re.compile(r"(?:bar\.sync|cp\.async\.wait_group\s+[1-9]|fence\.acquire)[^;]*;")


def solve(variant, kernel, edit, steps):
    with emulate(variant.limits, edit=lambda ptx: edit(ptx) if f"lswm_{kernel}(" in ptx else ptx):
        problem = random_problem(
            variant.rows if variant.rows > 4 else 2,
            steps,
            variant.width,
            dtype=variant.dtype,
        )
        problem.solve(Backend("cuda", emulated=True))


@pytest.mark.parametrize(
    ("variant", "kernel", "steps"),
    [
        (BLOCK, "forward", 6),
        (BLOCK, "backward", 6),
        (BLOCK, "gradients", 40),
        (Variant(H100, float32, 32, 4), "forward", 6),
        (Variant(H100, float32, 128, 4), "forward", 6),
        (Variant(H100, bfloat16, 256, 8), "forward", 6),
        (GRID, "forward", 2),
        (Variant(A100, bfloat16, 256, 19, 8), "forward", 2),
    ],
    ids=lambda value: f"cuda-{value}" if isinstance(value, Variant) else None,
)
def test_every_wait_is_needed(variant, kernel, steps):
    waits = []
    solve(variant, kernel, lambda ptx: waits.extend(WAIT.finditer(ptx)) or ptx, steps)
    if variant.layout.takes_turns:  # the barrier before the first loads only saves a second product
        waits.remove(next(wait for wait in waits if wait[0].startswith("bar")))
    assert len(waits) >= 3
    for wait in waits:
        with pytest.raises(ExecutionError, match="race"):
            solve(variant, kernel, lambda ptx, w=wait: ptx[: w.start()] + ptx[w.end() :], steps)
