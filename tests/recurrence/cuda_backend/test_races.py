"""The executor notices the loss of any one wait in a sweep's compiled code."""

import re

import pytest
from torch import bfloat16, float32

from tests.harness.gpu import ExecutionError, emulate
from tests.recurrence.problems import Backend, random_problem

pytestmark = pytest.mark.emulated

WAIT = re.compile(r"(?:bar\.sync|cp\.async\.wait_group\s+[1-9]|fence\.acquire)[^;]*;")


@pytest.mark.parametrize("sweep", ["forward", "backward"])
@pytest.mark.parametrize(
    ("dtype", "width"), [(bfloat16, 32), (float32, 32), (float32, 128)], ids="cuda-{}".format
)
def test_every_wait_is_needed(dtype, width, sweep):
    problem, waits = random_problem(2, 6, width, dtype=dtype), []

    def solve(edit):
        with emulate(edit=lambda ptx: edit(ptx) if f".entry lswm_{sweep}" in ptx else ptx):
            problem.solve(Backend("cuda", emulated=True))

    solve(lambda ptx: waits.extend(WAIT.finditer(ptx)) or ptx)
    assert len(waits) >= 4
    for wait in waits:
        with pytest.raises(ExecutionError, match="race"):
            solve(lambda ptx, wait=wait: ptx[: wait.start()] + ptx[wait.end() :])
