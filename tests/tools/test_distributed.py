"""Both operators' layers under DDP and FSDP2, and on DTensors: two gloo processes against one."""

import io
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lswm_kernels import LSWM, H3Conv, LongConv, parameter_groups
from lswm_kernels._core.tensors import relative_error
from tests.tools import dtensors, test_time_split

PROCESSES = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain = LSWM(5, 8, 2, recompute=True)
        self.both_ways = LSWM(8, 4, heads=2, bidirectional=True, init="long_memory")
        self.conv = LongConv(8, 16, bidirectional=True, butterfly=True)
        self.h3, self.implicit = H3Conv(8, 16, head_dim=2), LongConv(8, 16, kernel="implicit")
        for parameter in (*self.plain.parameters(), *self.both_ways.parameters()):
            nn.init.normal_(parameter, std=0.4)
        self.double()

    def forward(self, x):
        x = self.plain(x)[0]
        x = x + self.both_ways(x)[0]
        for layer in (self.conv, self.h3, self.implicit):
            x = x + layer(x)
        return x


def fit(model, rows):
    """Three steps, so that a stale copy of any weight would show."""
    optimizer = torch.optim.SGD(parameter_groups(model, kernel_lr=0.05), lr=0.1)
    data = torch.Generator().manual_seed(1)
    for _ in range(3):
        x = torch.randn(4, 12, 5, dtype=torch.float64, generator=data)[rows]
        optimizer.zero_grad()
        # Two calls before one backward, since DDP overwrites the buffers at each.
        sum((model(part)[..., :5] - part).square().mean() for part in (x, -x)).backward()
        optimizer.step()


def shard(model, mesh):
    for module in (*model.both_ways.cells, *model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def gather(model):
    return {
        name: v.full_tensor() if isinstance(v, DTensor) else v
        for name, v in model.state_dict().items()
    }


def load_sharded(mesh, folder):
    """Each loader brings a checkpoint's constants to a sharded model that was built with others."""

    def build(**options):
        squash = options.pop("squash", None)
        return nn.Sequential(H3Conv(4, 8, squash=squash), LSWM(4, 4, 2, **options))

    def by_accelerate(model, state_dict):
        from accelerate.utils import fsdp2_load_full_state_dict

        accelerator = SimpleNamespace(is_main_process=dist.get_rank() == 0, device="cpu")
        fsdp2_load_full_state_dict(accelerator, model, state_dict)

    def by_torch(model, state_dict):
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model.to_empty(device="cpu"), state_dict, options=options)

    def in_place(model, state_dict):
        checkpoint.save(state_dict, checkpoint_id=folder / "checkpoint")
        own = model.to_empty(device="cpu").state_dict()
        checkpoint.load(own, checkpoint_id=folder / "checkpoint")

    torch.manual_seed(0)
    stored, x = build(squash=0.01, input_limit=0.3, output_gain=7), torch.randn(2, 9, 4)
    for load in [by_torch, in_place] + [by_accelerate] * bool(find_spec("accelerate")):
        with torch.device("meta"):
            model = build()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        load(model, stored.state_dict())
        assert relative_error(model(x)[0], stored(x)[0]) < 1e-6, load


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=PROCESSES)
    rows, replicated = slice(rank, None, PROCESSES), Model()
    fit(nn.parallel.DistributedDataParallel(replicated), rows)
    mesh = init_device_mesh("cpu", (PROCESSES,))
    sharded = shard(Model(), mesh)
    fit(sharded, rows)
    trained = {"ddp": replicated.state_dict(), "fsdp2": gather(sharded)}
    torch.save(trained, folder / f"{rank}.pt")

    # Large models are built on the meta device, and initialised once they are sharded.
    with torch.device("meta"):
        late = Model()
    for layer in shard(late, mesh).to_empty(device="cpu").children():
        layer.reset_parameters()
    torch.save(gather(late), folder / "late.pt" if rank == 0 else io.BytesIO())
    load_sharded(mesh, folder)
    torch.manual_seed(0)
    dtensors.convolutions(mesh), dtensors.recurrences(mesh)
    test_time_split.check_all(mesh)
    dist.destroy_process_group()


@pytest.mark.timeout(300)
def test_two_processes_train_as_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), PROCESSES)
    start, alone = Model().state_dict(), Model()
    fit(alone, slice(None))
    for rank in range(PROCESSES):
        for method, trained in torch.load(tmp_path / f"{rank}.pt").items():
            for name, expected in alone.named_parameters():
                change = expected - start[name]
                assert change.any(), name
                assert relative_error(trained[name] - start[name], change) < 1e-7, (method, name)

    late = torch.load(tmp_path / "late.pt")
    assert 0.005 < late["conv.conv.kernel.weight"].std() < 0.02
    assert late["plain.cells.0.weight"].all() and not late["plain.cells.0.bias"].any()
    assert torch.equal(late["plain.cells.1.offset"], start["plain.cells.1.offset"])
    assert (late["both_ways.cells.0.bias"][:, 0, -1] > 100).all()
