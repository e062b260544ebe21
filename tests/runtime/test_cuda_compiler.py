"""NVRTC and the cache on disk."""

import multiprocessing
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from lswm_kernels.runtime import cache
from lswm_kernels.runtime.cuda import CudaError, Kernel, compiler, kernel

FILL = Kernel("fill.cu", "fill", (("SCALE", 2),), threads=32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LSWM_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Puts FILL's sources in place, and counts the calls of NVRTC."""
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(kernel, "SOURCES", tmp_path)
    (tmp_path / "value.cuh").write_text("constexpr int kValue = 1;\n")
    (tmp_path / "fill.cu").write_text(
        '#include "value.cuh"\nextern "C" __global__ void fill(int* to) { *to = SCALE * kValue; }\n'
    )
    with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as spy:
        yield spy


@pytest.mark.compile
class TestCompiler:
    def test_the_second_use_reads_the_cache(self, compilations):
        first = compiler.image(FILL, 90)
        assert first.startswith(b"\x7fELF")
        assert compiler.image(FILL, 90) == first
        assert compilations.call_count == 1

    def test_whatever_changes_the_code_misses_the_cache(self, compilations, tmp_path, monkeypatch):
        images = {compiler.image(FILL, 90), compiler.image(FILL, 80)}
        images.add(compiler.image(replace(FILL, defines=(("SCALE", 3),)), 90))
        (tmp_path / "value.cuh").write_text("constexpr int kValue = 5;\n")
        images.add(compiler.image(FILL, 90))
        assert len(images) == 4
        monkeypatch.setattr(compiler, "version", lambda: (99, 0))
        compiler.image(FILL, 90)
        assert compilations.call_count == 5

    @pytest.mark.parametrize(
        "damage",
        [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]],
        ids=["empty", "truncated", "changed"],
    )
    def test_a_damaged_entry_is_replaced(self, compilations, folder, damage):
        sound = compiler.image(FILL, 90)
        (entry,) = folder.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        assert compiler.image(FILL, 90) == compiler.image(FILL, 90) == sound
        assert compilations.call_count == 2

    def test_a_cache_that_cannot_be_written_does_no_harm(self, compilations, folder):
        sound = compiler.image(FILL, 90)
        (entry,) = folder.iterdir()
        entry.unlink()
        entry.mkdir()
        assert compiler.image(FILL, 90) == sound
        assert list(folder.iterdir()) == [entry]
        shutil.rmtree(folder)
        folder.touch()  # unlike permissions, a file in the way stops root too
        assert compiler.image(FILL, 90) == sound

    def test_an_error_comes_with_the_compilers_log(self, compilations, folder):
        with pytest.raises(
            CudaError, match=r'(?s)-DSCALE=oops.*fill\.cu\(2\).*"oops" is undefined'
        ):
            compiler.image(replace(FILL, defines=(("SCALE", "oops"),)), 90)
        assert not folder.exists()

    def test_a_gpu_newer_than_nvrtc_gets_ptx(self, compilations):
        ptx = compiler.image(FILL, 990)
        assert b".entry fill" in ptx
        assert ptx.endswith(b"\0")  # the driver reads it as a C string


def write_and_read(image):
    for _ in range(200):
        cache.write("key", image)
        assert cache.read("key") == image


def test_processes_that_fill_one_entry_never_see_half_of_it(folder):
    image, fork = bytes(range(256)) * 400, multiprocessing.get_context("fork")
    writers = [fork.Process(target=write_and_read, args=(image,)) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert [entry.name for entry in folder.iterdir()] == ["key"]


def test_where_the_cache_lies(monkeypatch, folder):
    monkeypatch.setenv("HOME", "/home")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache.directory() == folder
    monkeypatch.delenv("LSWM_KERNELS_CACHE")
    assert cache.directory() == Path("/xdg/lswm_kernels")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == Path("/home/.cache/lswm_kernels")
