"""The CPU's step kernels, in each build and on several threads."""

import pytest
import torch

from lswm_kernels import LSWM, LongConv
from lswm_kernels.conv.decoder.contract import ConvStep
from lswm_kernels.conv.decoder.op import LongConvStep
from lswm_kernels.recurrence.decoder.contract import StackStep
from lswm_kernels.runtime import cpu
from tests.c_structs import assert_cpu_structs
from tests.conv.test_cpu import build  # noqa: F401
from tests.decoders.serving import KINDS, Server, cross_every_tile, trained

DTYPES = [torch.float32, torch.float64, torch.bfloat16]


def test_the_structs_match():
    structs = {"StackStep": StackStep, "ConvStep": ConvStep, "LongConvStep": LongConvStep}
    assert_cpu_structs("common/decoder.h", {f"lswm::decoder::{k}": v for k, v in structs.items()})


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_build(dtype):
    """Rows take each of the products' shapes, and widths end inside a vector."""
    stack = Server(trained(LSWM(3, 2 * 83, 2, heads=2)).to(dtype), slots=11)
    stack.step()
    stack.step([slot > 2 for slot in range(11)], count=2)
    stack.check()
    cross_every_tile(Server(trained(LongConv(19, 500)).to(dtype), slots=11), 512)


@pytest.mark.parametrize("make", [lambda: LSWM(200, heads=2), lambda: LongConv(300, 64)])
def test_threads_change_no_bit(make):
    layer, results, before = make(), [], torch.get_num_threads()
    x = torch.randn(65, 28, getattr(layer, "d_model", 200))
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(torch.stack(list(map(layer.decoder(28), x))))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("kind", "entries"),
    [("lswm", ["lswm_step"]), ("longconv", ["long_conv_step"]), ("h3", ["conv_step"] * 2)],
)
def test_a_step_takes_the_step_kernels(kind, entries, monkeypatch):
    decoder, called = KINDS[kind]().decoder(1), []
    monkeypatch.setattr(cpu, "call", lambda entry, *_, **__: called.append(entry))
    decoder(torch.ones(1, 10))
    assert called == entries
