"""The CPU kernels, cross-compiled by setup.py and run under qemu, against float64.

On Debian this needs the packages g++-aarch64-linux-gnu and qemu-user.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lswm_kernels.recurrence.backends import cpu as recurrence_backend
from lswm_kernels.recurrence.backends.cpu import Plan
from lswm_kernels.runtime import cpu
from tests.conv import problems as conv
from tests.recurrence import problems as recurrence

ROOT = Path(__file__).parents[2]
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = [torch.float32, torch.float64]

pytestmark = [
    pytest.mark.compile,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)), reason=f"needs {COMPILER} and {QEMU}"
    ),
]


@pytest.fixture(scope="module")
def under_qemu(tmp_path_factory):
    """The command that calls the library. The optional builds for AVX fail, and are left out."""
    folder = tmp_path_factory.mktemp("aarch64")
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    (folder / "lswm_kernels/runtime").mkdir(parents=True)
    read_by_setup = "lswm_kernels/__init__.py", "lswm_kernels/runtime/stamp.py"
    for name in ("setup.py", "pyproject.toml", "README.md", *read_by_setup):
        shutil.copy(ROOT / name, folder / name)
    build = [sys.executable, "setup.py", "build_ext"]
    subprocess.run(build, cwd=folder, env=os.environ | {"CXX": COMPILER}, check=True)
    source, program = Path(__file__).with_name("remote_call.cpp"), folder / "remote_call"
    subprocess.run(
        [COMPILER, "-std=c++17", f"-I{ROOT / 'csrc'}", source, "-o", program], check=True
    )
    library = folder / "lswm_kernels/runtime/liblswm_baseline.so"
    return [QEMU, "-L", "/usr/aarch64-linux-gnu", program, library]


@pytest.fixture(autouse=True)
def calls(under_qemu, tmp_path, monkeypatch):
    """Sends each call of the CPU library to qemu, with the tensors that it points to."""
    storages, entries, data_ptr = {}, [], torch.Tensor.data_ptr

    def recorded_data_ptr(tensor):
        if tensor.numel():
            storages[data_ptr(tensor)] = tensor.untyped_storage()
        return data_ptr(tensor)

    def call(entry, arguments, *, threaded):
        remote_call([*under_qemu, entry], np.frombuffer(arguments, np.int64), storages, tmp_path)
        entries.append(entry)
        storages.clear()

    monkeypatch.setattr(torch.Tensor, "data_ptr", recorded_data_ptr)
    monkeypatch.setattr(cpu, "call", call)
    yield
    assert len(set(entries)) == 2, "a forward and a backward should have run"


def remote_call(command, arguments, storages, folder):
    """`storages` has an entry for each pointer in `arguments`. remote_call.cpp gives the format."""
    pointers = [index for index, word in enumerate(arguments) if word in storages]
    header = np.array([len(pointers), *pointers, *arguments])
    size, placed = header.nbytes, {}
    for index in pointers:
        storage = storages[arguments[index]]
        if storage.data_ptr() not in placed:
            size += -size % 64
            placed[storage.data_ptr()] = (
                size,
                torch.empty(0, dtype=torch.uint8).set_(storage).numpy(),
            )
            size += storage.nbytes()
        header[1 + len(pointers) + index] += placed[storage.data_ptr()][0] - storage.data_ptr()

    file = np.memmap(folder / "call", np.uint8, "w+", shape=size)
    file[: header.nbytes] = header.view(np.uint8)
    for offset, content in placed.values():
        file[offset : offset + len(content)] = content
    subprocess.run([*command, folder / "call"], check=True)
    for offset, content in placed.values():
        content[:] = file[offset : offset + len(content)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "plan"),
    [(1, Plan(1, 1, False, False)), (1, Plan(1, 2, True, True)), (14, Plan(2, 1, True, True))],
    ids=["unpacked", "crew", "row_groups"],
)
def test_the_recurrence(rows, plan, dtype, monkeypatch):
    monkeypatch.setattr(recurrence_backend, "plan", lambda *shape: plan)
    problem = recurrence.random_problem(rows, 6, 67, dtype=dtype)
    problem.but(resets=torch.rand(rows, 6) < 0.2).check(recurrence.Backend("cpu"))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "taps"), [(150, None), (700, None), (50, 3)])
def test_the_convolution(length, taps, dtype):
    conv.random_problem(2, 3, length, taps, 2, dtype).check(conv.Backend("cpu"))
