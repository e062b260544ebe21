"""Every kind of tiling against float64: small ones from their PTX, and real ones on a GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence.backends import triton as backend
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.torch_loop import saved_state
from lswm_kernels.recurrence.backends.triton import launch
from lswm_kernels.recurrence.reference import Control
from tests.harness.gpu import emulate
from tests.harness.targets import H100, KIB, MI300X
from tests.recurrence.problems import Backend, assert_same_bits, errors, random_problem

EMULATED, ON_GPU = Backend("triton", emulated=True), Backend("triton", "cuda")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def small(multiprocessors, kibibytes, gpu=H100):
    return replace(gpu, multiprocessors=multiprocessors, shared_memory=kibibytes * KIB)


def with_every_option(problem):
    rows, steps, _ = problem.x.shape
    lengths = (steps - torch.arange(rows)) % (steps + 1)
    padding = torch.arange(steps) >= lengths[:, None]
    problem.x[padding] = problem.dy[padding] = torch.nan
    return problem.but(lengths=lengths, resets=torch.rand(rows, steps) < 0.2, grad_clip=1.0)


def kind(tiling):
    return ("split" if tiling.split else "alone", "resident" if tiling.resident else "streamed")


@pytest.fixture
def plans():
    """The plan of each launch."""
    with mock.patch.object(launch, "_launch", wraps=launch._launch) as spy:
        yield lambda: [call.args[2] for call in spy.call_args_list]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("expected", "limits", "dtype", "rows", "heads", "width"),
    [
        # With more jobs than teams, a program starts over with another head.
        ("alone resident", small(1, 18), BF16, 9, 2, 19),
        ("alone resident", small(1, 64, MI300X), FP32, 17, 1, 16),
        ("alone streamed", small(1, 60), FP32, 9, 2, 33),
        # Three parts, in an exchange buffer that is padded for four.
        ("split resident", small(3, 227), BF16, 3, 2, 190),
        ("split streamed", small(3, 12), FP16, 9, 1, 95),
        ("split streamed", small(4, 30), FP32, 9, 2, 65),
        ("split streamed", small(2, 10, MI300X), BF16, 3, 1, 64),
    ],
    ids=lambda value: "" if isinstance(value, type(H100)) else str(value),
)
def test_tilings(plans, expected, limits, dtype, rows, heads, width):
    with emulate(limits):
        with_every_option(random_problem(rows, 3, width, heads, dtype)).check(EMULATED)
    assert {kind(plan.tiling) for plan in plans()} == {tuple(expected.split())}


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(("limits", "width"), [(small(4, 227), 1024), (small(16, 227), 4096)])
def test_the_largest_tiles(plans, limits, width):
    with emulate(limits):
        random_problem(1, 2, width, dtype=BF16).check(EMULATED)
    assert plans()[0].tiling.features >= 256


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(("rows", "width", "tile"), [(32, 256, 2048), (63, 251, 4096)])
def test_the_tilings_for_large_batches(plans, rows, width, tile):
    with emulate(small(4, 227)):
        with_every_option(random_problem(rows, 3, width, dtype=BF16)).check(EMULATED)
    tiling = plans()[0].tiling
    assert (tiling.features * tiling.rows, tiling.resident) == (tile, False)


@pytest.mark.gpu("triton")
@pytest.mark.parametrize(
    ("dtype", "rows", "heads", "width"),
    [
        (BF16, 2500, 1, 128),
        (FP32, 5000, 1, 100),
        (FP16, 33, 3, 256),
        (BF16, 9, 1, 300),
        (BF16, 300, 1, 1024),
        (FP32, 33, 1, 1025),
        (BF16, 2, 1, 4096),
        (BF16, 128, 1, 4096),
    ],
    ids=str,
)
def test_tilings_on_a_gpu(dtype, rows, heads, width):
    problem = with_every_option(random_problem(rows, 4, width, heads, dtype))
    assert_same_bits(problem.check(ON_GPU, parallel=False), problem.solve(ON_GPU, parallel=False))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def check_tf32(backend, width):
    problem = random_problem(2, 3, width)
    found = errors(problem.solve(backend), problem.exact())
    assert 1e-5 < found["y"] < 3e-3
    assert max(found.values()) < 1e-2


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("limits", "width"), [(H100, 64), (small(2, 24), 32)], ids=["alone", "split"]
)
def test_tf32_when_asked_for(tf32, limits, width):
    with emulate(limits):
        check_tf32(EMULATED, width)


@pytest.mark.gpu("triton")
@pytest.mark.skipif(bool(torch.version.hip), reason="most AMD GPUs have no TF32")
def test_tf32_on_a_gpu(tf32):
    check_tf32(ON_GPU, 64)


@pytest.mark.emulated
def test_no_tf32_where_the_gpu_has_none(tf32):
    with emulate(replace(MI300X, arch="gfx90a")):
        random_problem(2, 3, 16).check(EMULATED)


@pytest.mark.emulated
def test_a_kernel_that_outgrows_its_plan_is_planned_again():
    tried = []

    def refuse_once(kernel, *arguments, TILING, **keywords):
        tried.append(TILING)
        if len(tried) == 1:
            raise triton.OutOfResources(2, 1, "shared memory")
        return run(kernel, *arguments, TILING=TILING, **keywords)

    with emulate(small(2, 227)):
        run = triton.JITFunction.run
        with mock.patch.object(triton.JITFunction, "run", refuse_once):
            random_problem(2, 2, 32).check(EMULATED)
    assert tried[1].shared_memory < tried[0].shared_memory


@pytest.mark.emulated
def test_a_step_may_run_after_a_held_one():
    """The contract's own corner, on slices, with each optional tensor left out once."""
    p = random_problem(2, 3, 8)
    weight, bias, state = p.weight[None], p.bias[None], torch.stack(p.state, 1)
    control = torch.tensor([Control.RUN, Control.HOLD, Control.RUN], dtype=torch.uint8).expand(2, 3)
    saved = torch.full((2, 5, 64), torch.nan)
    with emulate():
        last = backend.forward(Forward(p.x, weight, bias, state, control, saved=saved[:, 1:4]))
        gradients = backend.backward(
            Backward(saved[:, 1:4], weight, bias, state, torch.stack(p.dstate, 1), control)
        )
    exact = p.but(x=p.x[:, ::2], dy=None).exact()
    assert relative_error(last[:, 1], exact["c"]) < 1e-5
    assert relative_error(gradients.state[:, 1], exact["dc"]) < 1e-4
    assert relative_error(gradients.weight[0], exact["dweight"]) < 1e-4
    fields = saved_state(saved, 1, 8)
    assert torch.equal(fields[:, 3], last[:, 1:])
    assert torch.equal(fields[:, 2], fields[:, 1])
    assert saved[:, 1:4].isfinite().all() and saved[:, ::4].isnan().all()
