"""The PTX executor computes what a GPU does, and stops at what a GPU forbids."""

import contextlib
import re

import pytest
import torch

from lswm_kernels.runtime import cuda
from tests.harness.gpu import ExecutionError, emulate
from tests.harness.targets import A100, H100
from tests.runtime.cuda_examples import example

CPU = torch.device("cpu")
EMULATED = pytest.param("cpu", id="cuda-emulated", marks=pytest.mark.emulated)
ON_GPU = pytest.param("cuda:0", id="cuda-gpu", marks=pytest.mark.gpu("cuda"))


@pytest.fixture(params=[EMULATED, ON_GPU])
def device(request):
    with emulate() if request.param == "cpu" else contextlib.nullcontext():
        yield torch.device(request.param)


def reverse(device=CPU, blocks=3, spacing=1, global_offset=0, shared_offset=0):
    values, result = torch.randn(2, 5, 128, device=device)[:, 1:4]  # with a gap between them
    arguments = (values, result, spacing, global_offset, shared_offset)
    cuda.launch(example("reverse"), device, blocks, *arguments)
    return result, values.flip(1)


def test_threads_meet_at_a_barrier(device):
    assert torch.equal(*reverse(device))


def test_conversions_round_as_torch_does(device):
    halves = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16).view(torch.float16).float()
    ties = (halves.view(torch.int32) | 0x1000).view(torch.float32)
    edges = torch.tensor([65519.9, 65520, 2**-25, 1.5 * 2**-24, 1 + 2**-8, torch.inf, torch.nan])
    spread = torch.randn(4096) * 10 ** (torch.rand(4096) * 16 - 10)
    values = torch.cat([edges, halves, ties, spread])[: 128 * 170].to(device)
    results = [values.bfloat16().zero_(), values.half().zero_(), torch.zeros_like(values)]
    cuda.launch(example("convert"), device, 170, values, *results)
    expected = [values.bfloat16(), values.half(), values.half().float()]
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


# The executor follows the PTX manual's figures. These layouts come from another source, CuTe's
# MMA and copy traits in NVIDIA's CUTLASS. Each maps (lane, value) to an index in a column-major
# matrix, and is given as the sizes and the strides of its digits, fastest first.
SUMS = (4, 8, 2, 2), (32, 1, 16, 8)
OPERANDS = {
    torch.bfloat16: (((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64))),
    torch.float32: (((4, 8, 2, 2), (16, 1, 8, 64)), ((4, 8, 2), (8, 1, 32))),
}
LOADED = (32, 2, 4), (2, 1, 64)
LOADED_TRANSPOSED = (4, 8, 2, 4), (16, 1, 8, 64)


def fragments(matrix, layout):
    """[lane, value]"""
    sizes, strides = layout
    by_digit = matrix.mT.contiguous().as_strided(sizes[::-1], strides[::-1])
    return by_digit.reshape(-1, 32).T.contiguous()


@pytest.mark.parametrize("dtype", OPERANDS, ids=["bf16", "tf32"])
def test_mma_takes_cutes_layouts(device, dtype):
    depth = 32 // dtype.itemsize
    shapes = (16, depth), (8, depth), (16, 8)
    a, b, c = (torch.randint(-99, 99, shape, device=device).float() for shape in shapes)
    operands = map(fragments, (a.to(dtype), b.to(dtype)), OPERANDS[dtype])
    sums = fragments(c, SUMS)
    cuda.launch(example("multiply", 32), device, 1, *operands, sums, dtype == torch.float32)
    assert torch.equal(sums, fragments(c + a @ b.T, SUMS))


def test_ldmatrix_gives_cutes_layouts(device):
    rows = torch.arange(256, dtype=torch.int16, device=device).view(32, 8)
    plain, transposed = torch.zeros_like(rows), torch.zeros_like(rows)
    cuda.launch(example("load_fragments", 32), device, 1, rows, plain, transposed)
    assert torch.equal(plain, fragments(rows.T, LOADED))
    assert torch.equal(transposed, fragments(rows.T, LOADED_TRANSPOSED))


def without(instruction):
    def edit(ptx):
        edited, count = re.subn(instruction + r"[^;]*;", "", ptx)
        assert count
        return edited

    return edit


@pytest.mark.emulated
class TestFaults:
    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            ({"blocks": 4}, "none of the launch's tensors"),
            ({"global_offset": -4}, "none of the launch's tensors"),
            ({"spacing": 3}, "of 1024 in shared memory"),
            ({"shared_offset": -4}, "byte -4 of 1024"),
            ({"global_offset": 2}, "misaligned 4-byte access"),
            ({"shared_offset": 2}, "misaligned 4-byte access"),
            ({"spacing": 0}, "race"),
        ],
        ids=str,
    )
    def test_a_bad_access_is_named_and_leaves_no_trace(self, fault, message):
        with emulate():
            with pytest.raises(ExecutionError, match=rf"(?s){message}.*block .*examples\.cu:\d+"):
                reverse(**fault)
            assert torch.equal(*reverse())

    def test_shared_memory_starts_as_nan(self):
        result = torch.zeros(128)
        with emulate():
            reverse()
            cuda.launch(example("read_unwritten"), CPU, 1, result)
        assert result.isnan().all()

    @pytest.mark.parametrize("seed", range(4))
    def test_a_race_in_shared_memory_is_found_in_any_order(self, seed):
        with (
            emulate(seed=seed, edit=without(r"bar\.sync")),
            pytest.raises(ExecutionError, match="race"),
        ):
            reverse()

    def test_blocks_that_write_one_address_race(self):
        with emulate(), pytest.raises(ExecutionError, match="race"):
            cuda.launch(example("write_block_index"), CPU, 2, torch.zeros(128))

    def test_deadlock(self):
        with emulate(), pytest.raises(ExecutionError, match="deadlock"):
            cuda.launch(example("divergent_barrier"), CPU, 1)

    @pytest.mark.parametrize("unknown", ["bar.arrive", "bar.sync.novel", "novel.b32"])
    def test_an_unknown_instruction_or_modifier_is_an_error(self, unknown):
        with (
            emulate(edit=lambda ptx: ptx.replace("bar.sync", unknown)),
            pytest.raises(ExecutionError, match=f"unknown instruction: `{unknown}"),
        ):
            reverse()

    def test_arguments_must_fit_the_parameters(self):
        with emulate(), pytest.raises(ExecutionError, match=r"\[8\] bytes, not \[4\]"):
            cuda.launch(example("read_unwritten"), CPU, 1, 1.0)

    @pytest.mark.parametrize(
        ("limits", "shape", "blocks"),
        [
            (H100, {}, 0),
            (H100, {"threads": 2048}, 1),
            (H100, {"cluster": 2}, 3),
            (A100, {"shared_memory": A100.shared_memory + 1}, 1),
        ],
    )
    def test_a_launch_must_fit_the_device(self, limits, shape, blocks):
        with emulate(limits), pytest.raises(ExecutionError, match="cannot launch"):
            cuda.launch(example("divergent_barrier", **shape), CPU, blocks)

    @pytest.mark.parametrize(("spacing", "replays"), [(1, 0), (2, 2 * 3 * 4)])
    def test_bank_conflicts(self, spacing, replays):
        """Two accesses by three blocks of four warps."""
        with emulate(count_bank_conflicts=True) as gpu:
            reverse(spacing=spacing)
        assert gpu.bank_conflicts.total() == replays


@pytest.mark.emulated
class TestClusters:
    def pass_on(self, expected_bytes=4 * 128, polls=2**26, edit=str):
        received = torch.zeros(2, 128, dtype=torch.int32)
        with emulate(edit=edit):
            kernel = example("pass_on", cluster=2, LSWM_MOST_POLLS=polls)
            cuda.launch(kernel, CPU, 2, received, expected_bytes)
        return received

    def test_words_reach_the_next_block(self):
        assert torch.equal(self.pass_on(), torch.arange(256).view(2, 128).flip(0))

    @pytest.mark.parametrize("instruction", [r"barrier\.cluster\.wait", r"fence\.acquire"])
    def test_a_missing_order_is_a_race(self, instruction):
        with pytest.raises(ExecutionError, match="race"):
            self.pass_on(edit=without(instruction))

    def test_a_round_that_never_ends_is_a_deadlock(self):
        with pytest.raises(ExecutionError, match="deadlock"):
            self.pass_on(expected_bytes=4 * 129)

    def test_the_kernel_gives_up_on_such_a_round(self):
        with pytest.raises(ExecutionError, match="trapped"):
            self.pass_on(expected_bytes=4 * 129, polls=100)
