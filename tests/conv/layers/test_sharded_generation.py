"""`prefill` and `step` under FSDP2, whose gathered weights keep no count of their changes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from lswm_kernels._core.tensors import relative_error
from tests.conv.layers.oracle import make, sequence


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("each_module", [False, True])
def test_a_cache_keeps_its_precision_and_notices_training(mesh, each_module):
    layer, x = make("h3", dtype=torch.float32), sequence(2, 9, torch.float32)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for module in reversed(list(layer.modules())) if each_module else [layer]:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    for method in ("prefill", "step"):
        fsdp.register_fsdp_forward_method(layer, method)
    y = layer(x)
    y.sum().backward()
    with torch.no_grad():
        y_t, cache = layer.step(x[:, 8], layer.prefill(x[:, :8])[1])
        assert relative_error(y_t, y[:, 8]) < 2e-2
        for module in layer.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
        torch.optim.SGD(layer.parameters(), 0.1).step()
        with pytest.raises(ValueError, match="weights have changed"):
            layer.step(x[:, 8], cache)
