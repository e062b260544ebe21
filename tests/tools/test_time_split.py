"""A sequence that is split by time gives one process's results, here on four processes.

test_distributed.py runs the same checks on two.
"""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from lswm_kernels import LSWM, H3Conv, LongConv, fft_conv, lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.cli.models import bits_in_stretches, bits_per_byte
from lswm_kernels.models import MIXERS, LanguageModel
from tests.conv import problems as conv
from tests.recurrence import problems as recurrence

FP64 = torch.float64
LAYERS = {
    "one head": lambda: LSWM(8, 6, 2),
    "heads": lambda: LSWM(8, 12, 2, heads=4, recompute=True),
    "uneven heads, both ways": lambda: LSWM(8, 10, 2, heads=5, bidirectional=True),
    "one head, both ways": lambda: LSWM(8, 4, 2, bidirectional=True),
    "LongConv": lambda: LongConv(8, 6, channels=2, squash=0.01),
    "LongConv, both ways": lambda: LongConv(8, 20, bidirectional=True, kernel="implicit"),
    "H3Conv": lambda: H3Conv(8, 20),
    "H3Conv, few heads": lambda: H3Conv(8, 20, head_dim=4, bidirectional=True),
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def assert_close(results, expected, case):
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        assert relative_error(whole(result), exact) < 1e-10, (case, index)


def build(name):
    torch.manual_seed(0)
    layer = LAYERS[name]().double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer


def solve(layer, x, state=(), only_state=False, **options):
    """The outputs, and the gradients of x, the first state and the parameters."""
    leaves = [tensor.requires_grad_() for tensor in (x, *state)]
    outputs = layer(x, *[state] * bool(state), **options)
    outputs = [outputs[0], *outputs[1]] if isinstance(outputs, tuple) else [outputs]
    used = outputs[1:] if only_state else outputs
    torch.autograd.backward(used, [output.detach().cos() for output in used])
    gradients = [leaf.grad for leaf in (*leaves, *layer.parameters())]
    layer.zero_grad()
    return outputs + gradients


def layers(mesh):
    # One row hands its state on, and five rows are traded. Five steps leave a fourth process none.
    for name, rows, steps in ((n, *shape) for n in LAYERS for shape in ((1, 13), (5, 5))):
        alone, case = build(name), (name, rows, steps)
        split = distribute_module(copy.deepcopy(alone), mesh)
        x, resets = torch.randn(rows, steps, 8, dtype=FP64), torch.rand(rows, steps) < 0.3
        lengths = [steps - 4, steps, 0, 2, 3][:rows]
        results = solve(split, placed(x, mesh, Shard(1)))
        assert results[0].placements == (Shard(1),)
        assert_close(results, solve(alone, x.clone()), case)

        x[torch.arange(steps) >= torch.tensor(lengths)[:, None]] = torch.nan
        state = ()
        if isinstance(alone, LSWM):
            state = tuple(torch.randn(5, len(alone.cells), rows, alone.hidden_size, dtype=FP64))
        for only_state in {False, bool(state)}:
            given = (x.clone(), tuple(field.clone() for field in state), only_state)
            expected = solve(alone, *given, lengths=lengths, resets=resets)
            replicated = tuple(placed(field, mesh, Replicate()) for field in state)
            given = (placed(x, mesh, Shard(1)), replicated, only_state)
            results = solve(split, *given, lengths=lengths, resets=placed(resets, mesh, Shard(1)))
            assert_close(results, expected, case)
        # Plain parameters count as replicated, and so does a plain `resets`.
        results = solve(alone, placed(x, mesh, Shard(1)), lengths=lengths, resets=resets)
        assert_close(results, solve(alone, x.clone(), lengths=lengths, resets=resets), case)


def operators(mesh):
    for rows, heads in ((1, 1), (4, 1), (2, 4)):
        p = recurrence.random_problem(rows, 11, 3, heads, FP64).but(grad_clip=0.5)
        p = p.but(lengths=torch.tensor([7, 11, 0, 3][:rows]), resets=torch.rand(rows, 11) < 0.2)
        x, dy, resets = (placed(each, mesh, Shard(1)) for each in (p.x, p.dy, p.resets))
        others = [placed(each, mesh, Replicate()) for each in (p.weight, p.bias, *p.state)]
        leaves = [leaf.requires_grad_() for leaf in (x, *others)]
        options = {"lengths": p.lengths, "resets": resets, "grad_clip": p.grad_clip}
        y, final = lswm(*leaves[:3], leaves[3:], **options)
        seeds = [dy, *(placed(field, mesh, Replicate()) for field in p.dstate)]
        gradients = torch.autograd.grad([y, *final], leaves, seeds)
        assert (y.placements, final.c.placements) == ((Shard(1),), (Replicate(),))
        assert_close([y, *final, *gradients], p.exact().values(), (rows, heads))

    problem = conv.random_problem(2, 6, 21, reverse=7, dtype=FP64)
    circular = conv.random_problem(1, 5, 9, dtype=FP64, circular=True)
    packed = problem.packed([21], [3, 18]).shared(3)
    for each in (problem, packed, problem.shared(1), problem.shared(2, own_skips=False), circular):
        each = each.but(bias=torch.randn(each.dy.shape[1], dtype=FP64))
        leaves = {
            name: placed(x, mesh, Shard(2) if x.dim() == 3 else Replicate()).requires_grad_()
            for name, x in each.inputs.items()
        }
        with CommDebugMode() as communication:
            y = fft_conv(**leaves, circular=each.circular, resets=each.resets)
            gradients = torch.autograd.grad(y, [*leaves.values()], placed(each.dy, mesh, Shard(2)))
        counts = {str(op): count for op, count in communication.get_comm_counts().items()}
        assert counts.pop("c10d.allgather_") == 1  # of a few numbers, to check the cuts
        assert counts.keys() == {"c10d.alltoall_base_"}
        assert y.placements == (Shard(2),)
        assert_close([y, *gradients], each.exact().values(), each.inputs["kernel"].shape)


def language_model(mesh):
    """As `train --split-context` runs it."""
    model, windows = LanguageModel(9, 8, MIXERS, 16).double(), torch.randint(9, (1, 12))
    results, expected = (
        [loss, *torch.autograd.grad(loss, [*model.parameters()])]
        for loss in (bits_in_stretches(model, windows, mesh), bits_per_byte(model, windows))
    )
    assert_close(results, expected, "language model")
    logits = distribute_module(copy.deepcopy(model), mesh).decoder(1).prefill(windows)
    assert_close([logits], [model(windows)], "its decoder")


def saved_bytes(layer, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = layer(x)  # noqa: F841 - so that no storage is freed and its address used again
    return sum(storages.values())


def memory(mesh):
    x = torch.randn(1, 4096, 16, requires_grad=True)
    for layer in (LSWM(16), LSWM(16, heads=4), LongConv(16, 4096), H3Conv(16, 4096)):
        alone = saved_bytes(layer, x)
        split = saved_bytes(layer, placed(x, mesh, Shard(1)).requires_grad_())
        assert alone / mesh.size() / 2 < split < 1.2 * alone / mesh.size(), layer


def refusals(mesh):
    x = placed(torch.randn(1, 8, 4), mesh, Shard(1))
    uneven = torch.randn(1, 1 + dist.get_rank() * 8, 4)
    uneven = DTensor.from_local(uneven, mesh, [Shard(1)], shape=(1, 40, 4), stride=(160, 4, 1))
    shapeless = DTensor.from_local(torch.randn(1, 6 - dist.get_rank(), 4), mesh, [Shard(1)])
    unseeded = LongConv(4, 8)
    nn.init.constant_(unseeded.output.bias, dist.get_rank())
    by_heads = LSWM(4, heads=4)
    by_heads.cells[0].weight = nn.Parameter(placed(by_heads.cells[0].weight, mesh, Shard(0)))
    for message, call in {
        "learned butterfly": lambda: LongConv(4, 8, bidirectional=True, butterfly=True)(x),
        "prefill cannot": lambda: LongConv(4, 8).prefill(x),
        "a channel for each": lambda: fft_conv(x[..., :1].mT, torch.ones(1, 3)),
        "as torch.chunk": lambda: LSWM(4)(uneven),
        "the whole shape": lambda: LSWM(4)(shapeless),
        "different weights": lambda: unseeded(x),
        "cannot take a DTensor": lambda: LSWM(4).decoder(1).prefill(x),
        "where the mesh splits time": lambda: fft_conv(
            x.mT, placed(x.full_tensor()[0].T, mesh, Shard(0))
        ),
        "must be replicated": lambda: by_heads(x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def with_fsdp(mesh):
    """One dimension of the mesh splits the rows and the parameters, and the other splits time."""
    rows = slice(mesh["rows"].get_local_rank(), None, 2)
    for name in ("heads", "one head, both ways", "LongConv", "H3Conv"):
        alone = build(name)
        split = fully_shard(
            distribute_module(copy.deepcopy(alone), mesh["time"]), mesh=mesh["rows"]
        )
        on_both = distribute_module(copy.deepcopy(alone), mesh)
        x = torch.randn(2, 9, 8, dtype=FP64)
        for layer, given in (
            (alone, x),
            (split, placed(x[rows], mesh["time"], Shard(1))),
            (on_both, placed(x, mesh, Shard(0), Shard(1))),
        ):
            optimizer = torch.optim.AdamW(layer.parameters(), 0.01, eps=1.0)
            for _ in range(2):
                y = layer(given)
                (y[0] if isinstance(y, tuple) else y).square().sum().div(len(given)).backward()
                optimizer.step(), optimizer.zero_grad()
        for layer in (split, on_both):
            assert_close(layer.parameters(), alone.parameters(), name)


def check_all(mesh):
    for check in (layers, operators, language_model, memory, refusals):
        torch.manual_seed(0)
        check(mesh)


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(minutes=2), 4, rank
    )
    check_all(init_device_mesh("cpu", (4,)))
    with_fsdp(init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "time")))
    dist.destroy_process_group()


@pytest.mark.exhaustive
def test_four_processes_compute_as_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), 4)
