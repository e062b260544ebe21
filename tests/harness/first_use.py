"""Helpers for the tests of what happens when a GPU is first used: self-tests and tuning."""

import contextlib
import functools
import re
from unittest import mock

import pytest

from lswm_kernels._core import dispatch, tuning
from lswm_kernels.runtime import cache, devices, self_test


def restart():
    """Forgets what a new process would not know."""
    self_test._verdicts.clear()
    tuning._choices.clear()
    dispatch._warn_once.cache_clear()


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """With the self-test on, and nothing stored but compiled kernels. Yields the cache's folder."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for entry in cache.directory().glob("*"):
        if not entry.name.startswith(("verdict", "timings")):
            (folder / entry.name).symlink_to(entry)
    monkeypatch.setenv("LSWM_KERNELS_CACHE", str(folder))
    monkeypatch.setenv("LSWM_KERNELS_SELF_TEST", "1")
    monkeypatch.delenv("LSWM_KERNELS_PLAN", raising=False)
    restart()
    yield folder
    restart()


@functools.cache
def miscompiled(*kernels):
    """An edit for `emulate`, in which the named kernels subtract where they should add.

    A name is "cuda:" or "triton:", and then the start of an entry point's name.
    """

    def edit(ptx):
        backend = "cuda" if "NVIDIA NVVM Compiler" in ptx else "triton"
        entry = re.search(r"\.entry (\w+)", ptx)[1]
        if not f"{backend}:{entry}".startswith(kernels):
            return ptx
        edited, count = re.subn(r"\badd((\.rn)?(\.ftz)?\.f32)", r"sub\1", ptx)
        assert count, f"{entry} adds no floats"
        return edited

    return edit


@contextlib.contextmanager
def timed(winner):
    """A stand-in for the clock, by which the plan of this full name is the fastest."""
    shortlist, names = tuning._shortlist, {}

    def noted(task, backends):
        runs = shortlist(task, backends)
        names.update({run: name for name, run in runs.items()})
        return runs

    def seconds(run, repeats, device):
        return 1e-3 if names[run] == winner else 2e-3

    with (
        mock.patch.object(tuning, "_shortlist", noted),
        mock.patch.object(devices, "seconds", seconds),
    ):
        yield


def backend_of(kernel):
    return "triton" if hasattr(kernel, "asm") else "cuda"


def launched(gpu):
    """Each launch as backend:entry."""
    return [f"{backend_of(kernel)}:{kernel.name}" for kernel, _ in gpu.launches]
