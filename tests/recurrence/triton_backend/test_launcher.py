"""What reaches the CUDA driver, through Triton's real launcher."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from lswm_kernels.recurrence.backends.triton import backend
from lswm_kernels.recurrence.backends.triton.plan import plan
from lswm_kernels.recurrence.call import Backward, Forward
from tests.harness import triton_driver
from tests.harness.targets import H100, KIB

pytestmark = pytest.mark.compile
ROWS, WIDTH, FAR = 3, 32, 2**35
SHARED_MEMORY = 6 * KIB  # too little for one program to hold this width
SMALL_GPU = replace(H100, multiprocessors=4, shared_memory=SHARED_MEMORY)


def launches_planned_for(limits, backward):
    x = torch.empty(ROWS, 1, WIDTH, dtype=torch.bfloat16)
    saved, weight = x.new_empty(ROWS, 1, 8 * WIDTH), x.new_empty(1, 6, WIDTH, WIDTH)
    bias, state = torch.empty(1, 6, WIDTH), torch.empty(ROWS, 5, WIDTH)
    far = x.as_strided(x.shape, (WIDTH, FAR, 1))

    def sweep():
        if not backward:
            return backend.forward(Forward(far, weight, bias, state, y=x))
        return backend.backward(Backward(saved, weight, bias, state, state, dy=far, grad_clip=0.25))

    # Like autograd's, a new thread has no CUDA context.
    with triton_driver.stand_in(limits, SHARED_MEMORY) as launches, ThreadPoolExecutor(1) as thread:
        thread.submit(sweep).result()
    return [each._replace(arguments=addressed(each.arguments)) for each in launches]


def addressed(arguments):
    return {name: a.data_ptr() if torch.is_tensor(a) else a for name, a in arguments.items()}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with triton_driver.start(tmp_path_factory.mktemp("driver")) as executor:
        yield executor


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_a_split_sweep_is_cooperative_and_gets_its_arguments(worker, backward):
    (launch,) = worker.submit(launches_planned_for, SMALL_GPU, backward).result()
    chosen = plan(SMALL_GPU, "16-bit", ROWS, 1, WIDTH)
    assert launch[:4] == (chosen.programs, 32 * chosen.tiling.warps, True, triton_driver.STREAM)
    *arguments, _tiling, alignment = launch.arguments.values()
    unused_scratch = [0, 0]
    assert launch.parameters == [a for a in arguments if a is not None] + unused_scratch
    assert FAR // alignment in launch.parameters


def test_what_triton_refuses_to_load_is_planned_again(worker):
    optimistic = replace(SMALL_GPU, shared_memory=H100.shared_memory)
    (launch,) = worker.submit(launches_planned_for, optimistic, False).result()
    assert not plan(optimistic, "16-bit", ROWS, 1, WIDTH).tiling.exchanges
    assert launch.arguments["TILING"].exchanges
