"""No kernel that an H100 can be given, up to width 4096, spills registers in its time loop."""

import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from lswm_kernels.recurrence.backends import triton as backend
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.backends.triton.plan import Plan, Tiling, candidates
from tests.harness.cuda_compile import mix
from tests.harness.targets import H100
from tests.harness.triton_compiler import compile_for

pytestmark = pytest.mark.compile
KINDS = {
    "bf16": (torch.bfloat16, "16-bit"),
    "fp16": (torch.float16, "16-bit"),
    "tf32": (torch.float32, "tf32"),
    "fp32": (torch.float32, "fp32"),
}
SAMPLE = {
    "bf16-64x64-split-streamed-backward",
    "bf16-16x8-split-resident512-backward",
    "bf16-128x8-alone-resident128-backward",
}


class Kernel(NamedTuple):
    """All that a kernel is specialised on."""

    kind: str
    tiling: Tiling
    plain: bool
    direction: str

    def __str__(self):
        tiling = self.tiling
        team = "plain" if self.plain else "split" if tiling.split else "alone"
        weights = f"resident{tiling.depth}" if tiling.resident else "streamed"
        return f"{self.kind}-{tiling.features}x{tiling.rows}-{team}-{weights}-{self.direction}"


def every_kernel():
    for kind, (_, arithmetic) in KINDS.items():
        tilings = (t for width in range(1, 4097) for t in candidates(H100, arithmetic, width))
        for tiling in dict.fromkeys(tilings):
            for plain in (False,) if tiling.exchanges else (False, True):
                for direction in ("forward", "backward"):
                    yield Kernel(kind, tiling, plain, direction)


def empty(*shape, dtype=torch.float32, offset=0):
    return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def compiled(kernel, *, rows=1, heads=1, width=16, offset=0, optional=True):
    """Through the real launch code. With `optional`, the call has all that the kernel can take."""
    dtype, size = KINDS[kernel.kind][0], heads * width
    x, saved = (
        empty(rows, 2, size, dtype=dtype, offset=offset),
        empty(rows, 2, 8 * size, dtype=dtype),
    )
    weight = empty(heads, 6, width, width, dtype=dtype, offset=offset)
    bias, state = empty(heads, 6, width, offset=offset), empty(rows, 5, size, offset=offset)
    control = None if kernel.plain else empty(rows, 2, dtype=torch.uint8, offset=offset)
    with (
        compile_for(H100) as launches,
        mock.patch.object(backend.plan, "plan", lambda *shape: Plan(kernel.tiling, 1, 1)),
        mock.patch.object(Tape, "gradients", lambda *call: ()),
    ):
        if kernel.direction == "forward":
            given = (control, x, saved) if optional else ()
            backend.forward(Forward(x, weight, bias, state, *given))
        else:
            grad_clip = None if kernel.plain else 1.0
            given = (control, x, x, grad_clip) if optional else ()
            call = Backward(saved, weight, bias, state, state, *given, parameter_gradients=optional)
            backend.backward(call)
    return launches[0]


def time_loop(code):
    """The smallest loop that holds every product on tensor cores and every softsign's 1 + |a|."""
    marks = [i.address for i in code.instructions if re.search(r"HG?MMA|FADD.*\|, 1$", i.text)]
    loops = code.loops()
    around = (loop for loop in loops if loop[0].address <= marks[0] < marks[-1] <= loop[-1].address)
    step = min(around, key=len)
    # A part of the loop that ptxas had moved behind it would branch back in.
    start, end = step[0].address, step[-1].address
    assert not any(start <= loop[0].address <= end < loop[-1].address for loop in loops)
    return step


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(kernel, marks=() if str(kernel) in SAMPLE else pytest.mark.exhaustive)
        for kernel in every_kernel()
    ],
    ids=str,
)
def test_the_time_loop_does_not_spill(kernel):
    launched = compiled(kernel)
    # With more, the launch could be planned again, to a kernel that is not listed here.
    assert launched.kernel.metadata.shared <= kernel.tiling.shared_memory
    step = mix(time_loop(launched.compiled))
    assert step["LDL"] + step["STL"] == 0


def test_the_sample_is_among_the_kernels():
    assert {str(kernel) for kernel in every_kernel()} >= SAMPLE


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("plain", [False, True], ids=["general", "plain"])
def test_nothing_else_makes_a_new_kernel(plain, direction):
    """So the list above is complete."""
    (tiling,) = candidates(H100, "16-bit", 16)
    kernel = Kernel("bf16", tiling, plain, direction)
    calls = [{}, {"rows": 16, "heads": 16}, {"width": 8}]
    if plain:
        calls += [{"optional": False}]
    else:
        calls += [{"width": 1}, {"width": 13, "optional": False}, {"offset": 1}]
    assert len({id(compiled(kernel, **call).kernel) for call in calls}) == 1
