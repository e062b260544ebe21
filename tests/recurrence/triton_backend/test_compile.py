"""The Triton kernels compile for each target within its resources, through the real launch code."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from lswm_kernels.recurrence.backends import triton as backend
from lswm_kernels.recurrence.backends.contract import Backward, Forward
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.backends.triton.kernels.forward import lswm_forward
from lswm_kernels.recurrence.backends.triton.plan import Tiling, plan
from tests.harness.cuda_compile import mix
from tests.harness.targets import A100, B200, H100, MI300X, NVIDIA, RTX_5090
from tests.harness.triton_compiler import compile_for

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("error:TRITON_")]
BATCHES = (8, 16, 32, 64, 128, 256, 512, 1024, 65536)
NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


def sweeps(limits, kind, rows, steps, width, *, options=False):
    """The launches of a forward and a backward. Their tensors are never touched."""
    x = torch.empty(rows, steps, width, dtype=NARROW.get(kind, torch.float32))
    saved, weight = x.new_empty(rows, steps, 8 * width), x.new_empty(1, 6, width, width)
    bias, state = torch.empty(1, 6, width), torch.empty(rows, 5, width)
    control = torch.empty(rows, steps, dtype=torch.uint8) if options else None
    grad_clip = 1.0 if options else None
    torch.set_float32_matmul_precision("high" if kind == "tf32" else "highest")
    try:
        with compile_for(limits) as launches, mock.patch.object(Tape, "gradients") as gemms:
            gemms.return_value = weight, bias
            backend.forward(Forward(x, weight, bias, state, control, x, saved))
            backend.backward(Backward(saved, weight, bias, state, state, control, x, x, grad_clip))
    finally:
        torch.set_float32_matmul_precision("highest")
    return launches


def order_of_accesses(launched):
    """S for a global store, B for a barrier and L for a load of the exchange buffer."""
    letters = {
        "S": r"tt\.store|buffer_store",
        "B": r"gpu\.barrier|ttg\.barrier all|atomic_rmw",
        "L": "cache(?:M|_m)odifier = cg",
    }
    pattern = "|".join(f"(?P<{letter}>{text})" for letter, text in letters.items())
    return "".join(found.lastgroup for found in re.finditer(pattern, launched.kernel.asm["ttgir"]))


def tensor_core_loops(launched):
    """The count of each SASS opcode, for each loop that uses tensor cores."""
    return [loop for loop in map(mix, launched.compiled.loops()) if loop["HMMA"] + loop["HGMMA"]]


def check(limits, kind, rows, width):
    arithmetic = "16-bit" if kind in NARROW else kind
    chosen = plan(limits, arithmetic, rows, 1, width)
    with mock.patch.object(backend.plan, "plan", lambda *_: chosen):  # without allocating the rows
        launches = sweeps(limits, kind, 1, 2, width, options=True)
    for each in launches:
        metadata, assembly = each.kernel.metadata, each.assembly
        assert metadata.shared <= chosen.tiling.shared_memory <= limits.shared_memory
        assert metadata.launch_cooperative_grid == (chosen.tiling.split)
        if metadata.launch_cooperative_grid:  # then one program must fit each multiprocessor
            assert each.programs <= limits.multiprocessors
            assert ("buffer_inv sc1" if limits is MI300X else "gpu.acquire") in assembly
            if limits is MI300X:  # each wave's stores land before the barrier that publishes them
                assert len(re.findall(r"ASMSTART\s+s_waitcnt vmcnt\(0\)", assembly)) == 2
        if chosen.tiling.exchanges:  # no optimisation has moved a load or store over a barrier
            assert re.fullmatch("B*(S+B)?(S+B+L+){2}S+", order_of_accesses(each))
        if limits is MI300X:
            assert "v_mfma" in assembly
            assert ("xf32" in assembly) == (kind == "tf32")
        else:
            assert each.compiled.registers * 32 * metadata.num_warps <= 2**16
            racy = triton.__version__.startswith(("3.6", "3.7"))
            assert getattr(metadata, "tmem_size", 0) <= (0 if racy else 512)
            assert ("mma." in assembly) == (kind != "fp32")
            assert ("cp.async" in assembly) == (chosen.tiling.stages > 1)


def name(value):
    return str(getattr(value, "arch", value))


@pytest.mark.parametrize(
    ("limits", "kind", "rows", "width"),
    [
        (H100, "bf16", 32, 1024),
        (A100, "tf32", 8, 33),
        (RTX_5090, "fp16", 8, 256),
        (B200, "bf16", 8, 64),
        (MI300X, "bf16", 8, 1024),
    ],
    ids=name,
)
def test_fits_the_target(limits, kind, rows, width):
    check(limits, kind, rows, width)


def every_tiling():
    """One case for each tile, kind of weights and target."""
    cases = {}
    for limits in (*NVIDIA, MI300X):
        for kind, arithmetic in (("bf16", "16-bit"), ("tf32", "tf32"), ("fp32", "fp32")):
            for width in (16, 32, 64, 128, 256, 512, 1024, 2048, 4096):
                for t, rows in ((plan(limits, arithmetic, b, 1, width).tiling, b) for b in BATCHES):
                    key = (limits, kind, t.features, t.rows, t.depth, t.resident, t.split)
                    cases.setdefault(key, (limits, kind, rows, width))
    return list(cases.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("limits", "kind", "rows", "width"), every_tiling(), ids=name)
def test_every_tiling_fits(limits, kind, rows, width):
    check(limits, kind, rows, width)


def test_a_step_at_the_headline_shape_is_lean():
    for each in sweeps(H100, "bf16", 32, 4096, 128):
        step = min(tensor_core_loops(each), key=Counter.total)
        assert each.kernel.metadata.shared <= plan(H100, "16-bit", 32, 1, 128).tiling.shared_memory
        assert step["HGMMA"] + step["HMMA"] == 48  # each weight meets a tensor core once
        assert step["LDL"] + step["STL"] == 0  # nothing spills
        assert step["LDG"] <= 5  # the weights stay on chip
        assert step["BAR"] <= 36  # stacks change their layout whole
        assert step.total() <= 1100


def test_batch_and_length_do_not_cause_a_new_compile():
    shapes = [(1, 1), (16, 16), (33, 7), (1000, 2)]
    launches = [sweeps(H100, "bf16", *shape, 12) for shape in shapes]
    assert len({id(each.kernel) for pair in launches for each in pair}) == 2


def test_a_kernel_on_disk_does_not_outlive_a_change_of_layout(monkeypatch):
    tiling = plan(H100, "16-bit", 8, 1, 256).tiling
    source = triton.compiler.ASTSource(lswm_forward, {}, {"TILING": tiling})
    before = source.hash()
    monkeypatch.setattr(Tiling, "depth_first", False)
    assert source.hash() != before


def test_compiles_at_width_1_with_every_optional_tensor_left_out():
    x, saved = torch.empty(1, 1, 1, dtype=torch.float16), torch.empty(1, 1, 8, dtype=torch.float16)
    weight, bias, state = torch.empty(1, 6, 1, 1), torch.empty(1, 6, 1), torch.empty(1, 5, 1)
    with compile_for(H100) as launches:
        backend.forward(Forward(x, weight, bias, state))
        backend.backward(Backward(saved, weight, bias, state, state, parameter_gradients=False))
    assert ["mma." in each.assembly for each in launches] == [True, True]
