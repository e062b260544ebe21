"""`upload`: how it is traced, and on a GPU how it copies."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export.passes import move_to_device_pass

from lswm_kernels._core.lengths import upload
from lswm_kernels.runtime import devices

GPU = torch.device("cuda", 0)


class Upload(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, values):
        return upload(values, self.device)


def test_a_tensor_that_is_already_there_is_not_copied():
    values = torch.arange(3)
    assert upload(values, values.device) is values


def test_tracing_keeps_the_copy_out_of_cuda_graphs():
    with FakeTensorMode():
        uploaded = upload(torch.arange(6).view(2, 3).T, GPU)
    assert (uploaded.device, uploaded.shape, uploaded.stride()) == (GPU, (3, 2), (2, 1))
    program = torch.export.export(Upload(GPU), (torch.arange(3),), strict=True)
    (call,) = (node for node in program.graph.nodes if node.op == "call_function")
    assert torch.Tag.cudagraph_unsafe in call.target.tags


def test_an_exported_upload_is_stored_and_moves_to_another_device():
    shapes, file = [{0: torch.export.Dim("rows")}], io.BytesIO()
    program = torch.export.export(Upload(GPU), (torch.arange(3),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    moved = move_to_device_pass(torch.export.load(io.BytesIO(file.getvalue())), "cpu").module()
    values = torch.arange(5)
    uploaded = moved(values)
    values.zero_()
    assert uploaded.tolist() == [0, 1, 2, 3, 4]


def test_a_capture_is_refused_with_its_remedy(monkeypatch):
    monkeypatch.setattr(devices, "is_capturing", lambda device: device == GPU)
    with pytest.raises(RuntimeError, match=r"CUDA graph.*Pass a tensor on cuda:0"):
        upload(torch.arange(3), GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_the_source_may_change_while_the_gpu_is_busy(pinned):
    values = torch.arange(1 << 20, pin_memory=pinned)
    upload(values, GPU)  # the first pinned allocation waits
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    uploaded = upload(values, GPU)
    values.zero_()
    assert not torch.cuda.current_stream().query()
    assert torch.equal(uploaded.cpu(), torch.arange(1 << 20))


@pytest.mark.gpu
def test_a_compiled_graph_reads_new_values_at_every_replay():
    compiled = torch.compile(lambda x, v: (x + 1) * upload(v, GPU), mode="reduce-overhead")
    for value in range(5):
        assert compiled(torch.ones(2, device=GPU), torch.full([2], value)).sum() == 4 * value
