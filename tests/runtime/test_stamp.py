"""A CPU library that was built from other sources is refused, in a checkout and in a wheel."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from lswm_kernels import LSWM, fft_conv
from lswm_kernels.cli import main
from lswm_kernels.runtime import cpu, stamp

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """The folder of the library in a copy of the checkout, from which the package now loads it."""
    folder, built = tmp_path / "lswm_kernels/runtime", Path(cpu.library()._name)
    folder.mkdir(parents=True)
    shutil.copy(built, folder)
    shutil.copytree(CSRC, tmp_path / "csrc")
    monkeypatch.setattr(cpu, "_FOLDER", folder)
    for name in ("library", "unavailable"):
        monkeypatch.setattr(cpu, name, getattr(cpu, name).__wrapped__)
    return folder


def convolves():
    return fft_conv(torch.ones(1, 1, 3), torch.ones(1, 2), backend="cpu").tolist() == [[[1, 2, 2]]]


@pytest.mark.parametrize("source", ["cpu/conv/conv.h", "common/cell.h", "cpu/conv/new.cpp"])
def test_an_edited_source_stops_both_operators(source, runtime, tmp_path):
    with (tmp_path / "csrc" / source).open("a") as file:
        file.write("// edited\n")
    remedy = "`python setup.py build_ext --inplace` in "
    for call in (LSWM(3), lambda x: fft_conv(x, x[0])):
        with pytest.raises(RuntimeError, match=remedy) as refusal:
            call(torch.ones(1, 2, 3))
        assert f"{remedy}{tmp_path}" in str(refusal.value)


def test_check_fails_and_gives_the_command(runtime, tmp_path, capsys):
    (tmp_path / "csrc/cpu/host.h").unlink()
    assert main(["check"]) == 1
    assert "python setup.py build_ext --inplace" in "".join(capsys.readouterr())


@pytest.mark.parametrize("other", ["cuda/ptx.cuh", "cpu/.#host.h", "cpu/host.h~"])
def test_other_files_need_no_rebuild(other, runtime, tmp_path):
    (tmp_path / "csrc" / other).write_text("edited")
    assert convolves()


def test_a_library_from_before_the_stamp_is_refused(runtime):
    (library,) = runtime.iterdir()
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-x", "c++", os.devnull]
    subprocess.run([*compiler, "-o", library], check=True)
    with pytest.raises(RuntimeError, match="built from other sources"):
        convolves()


@pytest.mark.parametrize("has_sources", [False, True])
def test_a_wheel_goes_by_its_record(has_sources, runtime, tmp_path):
    """A folder named csrc beside an installed package may be anyone's."""
    shutil.rmtree(tmp_path / ("csrc/cpu/conv" if has_sources else "csrc"))
    (runtime / stamp.RECORD).write_text(stamp.of_sources(CSRC))
    assert convolves()
    (runtime / stamp.RECORD).write_text("another release")
    with pytest.raises(RuntimeError, match="--force-reinstall"):
        convolves()
