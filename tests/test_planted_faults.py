"""Proves that the suite can fail: it must catch each fault, planted in a copy of the project.

Run it with `pytest -m exhaustive tests/test_planted_faults.py -s`.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
TRITON = "lswm_kernels/recurrence/backends/triton/kernels"
SCHEDULES = "lswm_kernels/recurrence/schedules"
CUDA = "csrc/cuda/recurrence"
CUDA_TESTS = "tests/recurrence/cuda_backend/test_kernels.py"
RING_TESTS = "tests/recurrence/cuda_backend/test_ring.py"
COMMON_SUITE = "tests/recurrence/test_backends.py"


class Fault(NamedTuple):
    path: str
    right: str
    wrong: str
    tests: str
    only: str = ""  # for pytest's -k


FAULTS = {
    "cell: wrong sign in a gradient": Fault(
        "csrc/common/cell.h",
        "d.c += d.h * slopes.u_by_c",
        "d.c -= d.h * slopes.u_by_c",
        COMMON_SUITE,
        "cuda",
    ),
    "cpu: 32-bit offset": Fault(
        "csrc/cpu/recurrence/sweep.h",
        "+ t * step_stride_",
        "+ int32_t(t * step_stride_)",
        COMMON_SUITE,
        "cpu",
    ),
    "cpu: padding stays on the tape": Fault(
        "csrc/cpu/recurrence/backward.cpp",
        "if (r >= step.live_rows) return;",
        "return;",
        COMMON_SUITE,
        "cpu and padding",
    ),
    "decoder: h does not wait for c": Fault(
        "csrc/cuda/decoder/lswm_step.cu",
        "load_and_acquire(finished) < job.panels",
        "load_and_acquire(finished) < 1",
        "tests/decoders/test_cuda.py",
        "test_lswm",
    ),
    "decoder: a tile reads the ring too soon": Fault(
        "csrc/cuda/decoder/conv_tiles.cu",
        "before this one writes there.\n    __syncthreads();",
        "before this one writes there.",
        "tests/decoders/test_cuda.py",
        "test_convolution",
    ),
    "triton: dropped mask": Fault(
        f"{TRITON}/tiles.py",
        "(offsets < width - first)",
        "(offsets >= 0)",
        COMMON_SUITE,
        "triton",
    ),
    "triton: 16-bit state": Fault(
        f"{TRITON}/forward.py",
        "cell.State(h, c, q, k, v)",
        "cell.State(h, c.to(x.dtype.element_ty).to(tl.float32), q, k, v)",
        COMMON_SUITE,
        "triton and 16_bits",
    ),
    "triton: 32-bit offset": Fault(
        f"{TRITON}/tiles.py",
        "offsets * unit(PLAIN)",
        "(offsets * unit(PLAIN)).to(tl.int32)",
        COMMON_SUITE,
        "triton and offsets",
    ),
    "triton: lost barrier between programs": Fault(
        f"{TRITON}/products.py",
        "barrier.meet(team.counters,",
        "barrier.meet(None,",
        "tests/recurrence/triton_backend/test_kernels.py",
        "split",
    ),
    "triton: lost barrier within a program": Fault(
        f"{TRITON}/barrier.py",
        "before its release.\n    tl.debug_barrier()",
        "before its release.",
        "tests/recurrence/triton_backend/test_barrier.py",
    ),
    "cuda: lost barrier": Fault(
        f"{CUDA}/cluster/exchange.cuh",
        "    __syncthreads();\n  }\n\n  LSWM_DEVICE Vector<u32, 4> columns",
        "  }\n\n  LSWM_DEVICE Vector<u32, 4> columns",
        COMMON_SUITE,
        "cuda",
    ),
    "cuda: reads a copy before it lands": Fault(
        f"{CUDA}/backward.cu",
        "    await_copies<kLookahead - 1>();",
        "    await_copies<kLookahead>();",
        COMMON_SUITE,
        "cuda",
    ),
    "cuda: gradient crosses a reset": Fault(
        f"{CUDA}/backward.cu",
        "choose(command.resets(), {}, d)",
        "d",
        COMMON_SUITE,
        "cuda and resets",
    ),
    "cuda: 32-bit offset": Fault(
        f"{CUDA}/record.cuh",
        "row * strides.row",
        "int(row * strides.row)",
        COMMON_SUITE,
        "cuda and offsets",
    ),
    "cuda: the weights' gradients ignore a reset": Fault(
        f"{CUDA}/gradients.cu", "controls_[i] == kReset", "false", COMMON_SUITE, "cuda and resets"
    ),
    "cuda: a grid keeps sums from empty words": Fault(
        f"{CUDA}/grid/team.cuh", "if (any_nan(sums))", "if (false)", RING_TESTS, "round"
    ),
    "cuda: a grid empties words that are still needed": Fault(
        f"{CUDA}/grid/ring.cuh",
        "own_word_, -2 * turns_of",
        "own_word_, 0 * turns_of",
        RING_TESTS,
        "round",
    ),
    "cuda: a grid leaves an operand in its ring": Fault(
        f"{CUDA}/grid/ring.cuh",
        "own_word_, -2 * turns_of",
        "own_word_, -1 * turns_of",
        RING_TESTS,
        "round",
    ),
    "cuda: a grid's fences are too rare": Fault(
        f"{CUDA}/grid/ring.cuh",
        "steps_to_fence_ = sizes_.steps_per_fence;",
        "steps_to_fence_ = 4 * sizes_.steps_per_fence;",
        RING_TESTS,
        "round",
    ),
    "cuda: a NaN passes for an empty word": Fault(
        f"{CUDA}/grid/ring.cuh", "kEmptyWord - 1)", "kEmptyWord)", RING_TESTS, "looks_empty"
    ),
    "cuda: two turns park in one place": Fault(
        f"{CUDA}/carried.cuh", "* turns_ + turn)", "* turns_ + turn / 2)", CUDA_TESTS, "rows19"
    ),
    "cuda: a held step is not parked": Fault(
        f"{CUDA}/backward.cu", "command.holds() || when.step", "when.step", CUDA_TESTS, "rows19"
    ),
    "ptx: a pair's halves are swapped": Fault(
        "csrc/cuda/ptx.cuh", "bf16x2.f32 %0, %1, %2", "bf16x2.f32 %0, %2, %1", COMMON_SUITE, "cuda"
    ),
    "ptx: ldmatrix does not transpose": Fault(
        "csrc/cuda/ptx.cuh", 'LSWM_LOAD(".trans")', 'LSWM_LOAD("")', COMMON_SUITE, "cuda"
    ),
    "ptx: an unwanted copy reads anyway": Fault(
        "csrc/cuda/ptx.cuh", "wanted ? kBytes : 0", "kBytes", COMMON_SUITE, "cuda"
    ),
    "ptx: a cluster waits for the wrong round": Fault(
        "csrc/cuda/ptx.cuh", '"r"(round % 2)', '"r"(0)', CUDA_TESTS, "cluster4"
    ),
    "ptx: a grid releases only to its own block": Fault(
        "csrc/cuda/ptx.cuh", "fence.acq_rel.gpu", "fence.acq_rel.cta", RING_TESTS, "round"
    ),
    "conv: missing conjugate": Fault(
        "csrc/cuda/conv/gradients.cuh",
        "conjugate(z.at[1])",
        "z.at[1]",
        "tests/conv/test_backends.py",
        "cuda",
    ),
    "conv: lost barrier between planes": Fault(
        "csrc/cuda/conv/fft.cuh",
        "synchronize<kSharers>();  // the real parts",
        "// the real parts",
        "tests/conv/cuda_backend/test_transforms.py",
    ),
    "conv: lost barrier between two forward transforms": Fault(
        "csrc/cuda/conv/fft.cuh",
        "void release() const { synchronize<kThreads>(); }",
        "void release() const {}",
        "tests/conv/cuda_backend/test_transforms.py",
    ),
    "conv: lost barrier before the next tile": Fault(
        "csrc/cuda/conv/direct/forward.cu",
        "__syncthreads();  // y is read",
        "// y is read",
        "tests/conv/cuda_backend/test_direct.py",
    ),
    "conv: a short filter crosses a boundary": Fault(
        "csrc/cuda/conv/direct/filter.cuh",
        "together(min(run, begin),",
        "together(run,",
        "tests/conv/cuda_backend/test_direct.py",
    ),
    "conv: 32-bit offset": Fault(
        "csrc/cuda/conv/window.cuh",
        "const u64 index = sample_",
        "const int index = sample_",
        "tests/conv/test_backends.py",
        "cuda and offsets",
    ),
    "parallel: a small value is held to its field's size": Fault(
        f"{SCHEDULES}/parallel.py",
        "self._tolerance * size +",
        "self._tolerance * size.amax(-1, True) +",
        "tests/recurrence/test_parallel.py",
        "not emulated",
    ),
    "parallel: backward pieces start from the wrong state": Fault(
        f"{SCHEDULES}/chunks.py",
        "range(piece.stop, piece.stop + 1)",
        "range(piece.stop - 1, piece.stop)",
        "tests/recurrence/test_parallel.py",
        "not emulated",
    ),
    "parallel: a row that ends in a second run keeps a wrong state": Fault(
        f"{SCHEDULES}/parallel.py",
        "(held & ~held_at_start)",
        "(held & held_at_start)",
        "tests/recurrence/test_parallel.py",
        "not emulated",
    ),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_fault_still_applies(fault):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1
    assert (ROOT / fault.tests).exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_fault_is_caught(fault, tmp_path):
    copy = tmp_path / "project"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "results"))
    (ROOT / ".harness_cache").mkdir(exist_ok=True)
    (copy / ".harness_cache").symlink_to(ROOT / ".harness_cache")
    source = copy / fault.path
    source.write_text(source.read_text().replace(fault.right, fault.wrong))
    if fault.path.startswith(("csrc/cpu", "csrc/common")):  # or the stamp would fail the tests
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(build, cwd=copy, check=True, capture_output=True)

    # In a worker, so that a crash is a failed test too.
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "-n1",
        "--tb=line",
        fault.tests,
        "-k",
        fault.only,
    ]
    output = subprocess.run(tests, cwd=copy, capture_output=True, text=True).stdout
    caught = re.search(r"^FAILED .*", output, re.MULTILINE)
    assert caught and not re.search("CompilationError|nvrtcCompile", output), output[-3000:]
    print(f"\n{caught[0][:200]}")
