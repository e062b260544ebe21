"""The ops on DTensors: two gloo processes against one, with no communication inside an op."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from lswm_kernels import fft_conv
from tests.conv.problems import ROWS, assert_accurate, random_problem

PROCESSES = 2


def check_conv(mesh, problem, rows, taps, skip=None, wanted=None, communicates=False):
    placements = dict.fromkeys(ROWS, rows) | {"skip": skip or taps}
    inputs = {
        name: distribute_tensor(x, mesh, [placements.get(name, taps)])
        for name, x in problem.inputs.items()
    }
    leaves = {name: inputs[name].requires_grad_() for name in wanted or inputs}
    if problem.resets is not None:
        by_sample = rows if rows == Shard(0) else Replicate()
        inputs["resets"] = distribute_tensor(problem.resets, mesh, [by_sample])
    dy = distribute_tensor(problem.dy, mesh, [rows])
    with CommDebugMode() as communication:
        y = fft_conv(**inputs)
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    assert bool(communication.get_total_counts()) == communicates
    assert communicates or y.placements == (rows,)
    results = zip(("y", *leaves), (y, *gradients), strict=True)
    assert_accurate({name: value.full_tensor() for name, value in results}, problem.exact())


def convolutions(mesh):
    problem = random_problem(3, 12, 20, reverse=7, dtype=torch.float64)
    packed = problem.packed([20], [3, 17], [10, 10])
    for rows, taps in ((Shard(0), Replicate()), (Shard(1), Shard(0))):
        for each in (problem, packed.shared(4), problem.shared(2, own_skips=False)):
            check_conv(mesh, each, rows, taps)
        for wanted in (["u"], ["kernel"], ["post_gate", "skip"]):
            check_conv(mesh, problem, rows, taps, wanted=wanted)
    check_conv(mesh, random_problem(2, 5, 20, dtype=torch.float64), Shard(1), Shard(0))
    check_conv(mesh, problem.shared(1), Shard(1), Replicate(), skip=Shard(0))
    check_conv(mesh, problem.shared(1, own_skips=False), Shard(1), Replicate())
    # These cannot run as they lie: one would cut a filter's channels, and the other time.
    check_conv(mesh, problem.shared(3), Shard(1), Shard(0), communicates=True)
    check_conv(mesh, problem, Shard(2), Replicate(), communicates=True)


def worker(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=PROCESSES)
    convolutions(init_device_mesh("cpu", (PROCESSES,)))
    dist.destroy_process_group()


@pytest.mark.timeout(300)
def test_two_processes_compute_what_one_does(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), PROCESSES)
