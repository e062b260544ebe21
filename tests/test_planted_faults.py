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
PARALLEL = "lswm_kernels/recurrence/parallel"
COMMON_SUITE = "tests/recurrence/test_backends.py"


class Fault(NamedTuple):
    path: str
    right: str
    wrong: str
    tests: str
    only: str = ""  # for pytest's -k


FAULTS = {
    "cell: wrong sign in a gradient": Fault(
        "csrc/common/cell.h", "d.c += d.h * softsign", "d.c -= d.h * softsign", COMMON_SUITE, "cuda"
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
        "cpu",
    ),
    "triton: dropped mask": Fault(
        f"{TRITON}/tiles.py",
        "real = real_rows & (features < TILING.width)",
        "real = real_rows & (features >= 0)",
        COMMON_SUITE,
        "triton",
    ),
    "triton: 16-bit state": Fault(
        f"{TRITON}/forward.py",
        "cell.State(h, c, q, k, v)",
        "cell.State(h, c.to(x.dtype.element_ty).to(tl.float32), q, k, v)",
        COMMON_SUITE,
        "triton",
    ),
    "triton: 32-bit offset": Fault(
        f"{TRITON}/backward.py",
        "dy + tile.rows * dy_row * ALIGNMENT",
        "dy + (tile.rows * dy_row * ALIGNMENT).to(tl.int32)",
        COMMON_SUITE,
        "triton and (offsets or layouts)",
    ),
    "triton: lost barrier between programs": Fault(
        f"{TRITON}/products.py",
        "barrier.meet(counters, team, TILING.parts,",
        "barrier.meet(counters, team, 1,",
        "tests/recurrence/triton_backend/test_kernels.py",
    ),
    "triton: lost barrier within a program": Fault(
        f"{TRITON}/barrier.py",
        "before its release.\n    tl.debug_barrier()",
        "before its release.",
        "tests/recurrence/triton_backend",
        "barrier",
    ),
    "cuda: lost barrier": Fault(
        "csrc/cuda/recurrence/exchange.cuh",
        "    __syncthreads();\n  }\n\n  LSWM_DEVICE Vector<u32, 4> columns",
        "  }\n\n  LSWM_DEVICE Vector<u32, 4> columns",
        COMMON_SUITE,
        "cuda",
    ),
    "cuda: reads a copy before it lands": Fault(
        "csrc/cuda/recurrence/backward.cu",
        "await_copies<kLookahead - 1>();",
        "await_copies<kLookahead>();",
        COMMON_SUITE,
        "cuda",
    ),
    "cuda: gradient crosses a reset": Fault(
        "csrc/cuda/recurrence/backward.cu",
        "select(reset, {}, d[j])",
        "d[j]",
        COMMON_SUITE,
        "cuda and (resets or lengths)",
    ),
    "cuda: 32-bit offset": Fault(
        "csrc/cuda/recurrence/streams.cuh",
        "place.row * sequence.strides.row",
        "int(place.row * sequence.strides.row)",
        COMMON_SUITE,
        "cuda and (offsets or layouts)",
    ),
    "conv: missing conjugate": Fault(
        "csrc/cuda/conv/backward.cu",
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
        "tests/conv",
        "cuda and emulated",
    ),
    "conv: 32-bit offset": Fault(
        "csrc/cuda/conv/window.cuh",
        "const u64 index = sample_",
        "const int index = sample_",
        "tests/conv/test_backends.py",
        "cuda and offsets",
    ),
    "parallel: a quiet channel is held to the field's size": Fault(
        f"{PARALLEL}/boundaries.py",
        ".minimum(size.mean(1, keepdim=True))",
        "",
        "tests/recurrence/test_parallel.py",
        "not emulated",
    ),
    "parallel: 16-bit matches go unconfirmed": Fault(
        f"{PARALLEL}/directions.py",
        "return self.source.itemsize == 2",
        "return False",
        "tests/recurrence/test_parallel.py",
        "latch",
    ),
    "parallel: backward chunks start from the wrong state": Fault(
        f"{PARALLEL}/directions.py",
        "previous[0] - 1 : previous[-1] :",
        "previous[0] : previous[-1] + 1 :",
        "tests/recurrence/test_parallel.py",
        "not emulated",
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_fault_is_caught(fault, tmp_path):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1, "the fault no longer applies"
    copy = tmp_path / "project"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "results"))
    (ROOT / ".harness_cache").mkdir(exist_ok=True)
    (copy / ".harness_cache").symlink_to(ROOT / ".emulator_cache")
    source = copy / fault.path
    source.write_text(source.read_text().replace(fault.right, fault.wrong))
    if fault.path.startswith("csrc/cpu"):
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
    assert caught and not re.search("ninja|CompilationError", output), output[-3000:]
    print(f"\n{caught[0][:200]}")
