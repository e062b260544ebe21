"""The ops on DTensors against float64, with no communication inside an op.

Each process of test_distributed.py runs these checks.
"""

import copy

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from lswm_kernels import LSWM, fft_conv, lswm
from lswm_kernels._core.tensors import relative_error
from tests.conv.problems import ROWS, assert_accurate, random_problem
from tests.recurrence import problems as recurrence


def check_conv(mesh, problem, rows, taps, skip=None, wanted=None, communicates=False):
    placements = dict.fromkeys(ROWS, rows) | {"skip": skip or taps, "bias": skip or taps}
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
        y = fft_conv(**inputs, activation=problem.activation)
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    assert bool(communication.get_total_counts()) == communicates
    assert communicates or y.placements == (rows,)
    results = zip(("y", *leaves), (y, *gradients), strict=True)
    assert_accurate({name: value.full_tensor() for name, value in results}, problem.exact())


def convolutions(mesh):
    problem = random_problem(3, 12, 20, reverse=7, dtype=torch.float64)
    activated = problem.activated("silu")
    packed = activated.packed([20], [3, 17], [10, 10])
    for rows, taps in ((Shard(0), Replicate()), (Shard(1), Shard(0))):
        for each in (problem, packed.shared(4), problem.shared(2, own_skips=False)):
            check_conv(mesh, each, rows, taps)
        for wanted in (["u"], ["kernel"], ["post_gate", "skip"]):
            check_conv(mesh, problem, rows, taps, wanted=wanted)
    check_conv(mesh, random_problem(2, 5, 20, dtype=torch.float64), Shard(1), Shard(0))
    check_conv(mesh, activated.shared(1), Shard(1), Replicate(), skip=Shard(0))
    check_conv(mesh, problem.shared(1, own_skips=False), Shard(1), Replicate())
    # This cannot run as it lies, since it would cut a filter's channels.
    check_conv(mesh, problem.shared(3), Shard(1), Shard(0), communicates=True)


def check_lswm(mesh, p, features, parameters, communicates=False, **options):
    def placed(tensor, placement):
        return distribute_tensor(tensor, mesh, [placement]).requires_grad_(
            tensor.is_floating_point()
        )

    rows = features if features == Shard(0) else Replicate()
    fields = Shard(1) if features == Shard(2) else rows
    x, weight, bias = (
        placed(p.x, features),
        placed(p.weight, parameters),
        placed(p.bias, parameters),
    )
    state, dy = [placed(field, fields) for field in p.state or ()], placed(p.dy, features).detach()
    options |= {
        n: placed(t, rows) for n in ("lengths", "resets") if (t := getattr(p, n)) is not None
    }
    with CommDebugMode() as communication:
        y, final = lswm(x, weight, bias, state or None, **options)
        gradients = torch.autograd.grad(y, [x, weight, bias, *state], dy)
    assert bool(communication.get_total_counts()) == communicates
    assert communicates or (y.placements, final.c.placements) == ((features,), (fields,))
    exact = p.but(dstate=None).exact()
    results = {n: t.full_tensor() for n, t in zip(exact, (y, *final, *gradients), strict=True)}
    recurrence.assert_within(results, exact, p.limits(exact))


def recurrences(mesh):
    p = recurrence.random_problem(3, 5, 3, heads=4, dtype=torch.float64)
    masked = p.but(lengths=torch.tensor([5, 0, 3]), resets=torch.rand(3, 5) < 0.3)
    for features, parameters in ((Shard(0), Replicate()), (Shard(2), Shard(0))):
        check_lswm(mesh, masked, features, parameters)
        check_lswm(mesh, p.but(state=None), features, parameters, recompute=True)
    # This cannot run as it lies, since it would cut a head.
    odd = recurrence.random_problem(2, 4, 2, heads=3, dtype=torch.float64)
    check_lswm(mesh, odd, Shard(2), Shard(0), communicates=True)

    def by_heads(name, module, mesh):
        for key, parameter in module.named_parameters(recurse=False):
            setattr(module, key, torch.nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0)])))

    for features, partition in ((Shard(2), by_heads), (Shard(0), None)):
        layer = LSWM(12, 12, 2, heads=4, dtype=torch.float64)
        split = distribute_module(copy.deepcopy(layer), mesh, partition)
        x = distribute_tensor(p.x, mesh, [features])
        _, state = split(x)
        with CommDebugMode() as communication:
            y, final = split(x, state)
            torch.autograd.backward([y, *final], [x, *state.detach()])
        assert not communication.get_total_counts()
        _, state = layer(p.x)
        y, final = layer(p.x, state)
        torch.autograd.backward([y, *final], [p.x, *state.detach()])
        for ours, expected in zip(split.parameters(), layer.parameters(), strict=True):
            assert relative_error(ours.grad.full_tensor(), expected.grad) < 1e-11
