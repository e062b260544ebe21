"""The test that each GPU kernel takes at its first use, and what follows if it fails."""

import contextlib
import os
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lswm_kernels.recurrence.backends import trial
from lswm_kernels.recurrence.backends import triton as triton_backend
from lswm_kernels.recurrence.backends.triton import plan as triton_plan
from lswm_kernels.runtime import cuda, devices, self_test
from lswm_kernels.runtime.cuda import driver
from tests.conv import problems as conv
from tests.harness.first_use import launched, miscompiled, new_machine, restart  # noqa: F401
from tests.harness.gpu import emulate, triton
from tests.harness.targets import H100, MI300X
from tests.recurrence import problems as recurrence

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("new_machine")]
EACH_PATH = [("lswm", "cuda"), ("lswm", "triton"), ("fft_conv", "cuda")]
each_path = pytest.mark.parametrize(("operator", "backend"), EACH_PATH)


def check(operator, backend):
    """Forward and backward, against float64."""
    torch.manual_seed(0)
    if operator == "lswm":
        return recurrence.random_problem(2, 3, 24).check(recurrence.Backend(backend))
    return conv.random_problem(2, 3, 50).check(conv.Backend(backend))


def count_launches(operator, backend, limits=H100, **options):
    with emulate(limits, **options) as gpu:
        check(operator, backend)
    return len(gpu.launches) + len(gpu.trial_launches)


def without_self_test():
    return mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST="0")


@each_path
def test_it_runs_the_very_kernels_twice_and_then_never_again(operator, backend):
    with emulate() as gpu:
        check(operator, backend)
    served, tested = ([kernel for kernel, _ in each] for each in (gpu.launches, gpu.trial_launches))
    assert set(tested) == set(served)
    assert all(tested.count(kernel) >= 2 for kernel in served)
    assert count_launches(operator, backend) == len(served)
    restart()
    assert count_launches(operator, backend) == len(served)


def test_another_gpu_or_driver_tests_again(monkeypatch):
    first = count_launches("fft_conv", "cuda")
    assert count_launches("fft_conv", "cuda", replace(H100, identity="a newer driver")) == first
    restart()
    monkeypatch.setattr(cuda.compiler, "version", lambda: (99, 0))
    assert count_launches("fft_conv", "cuda") == first


def test_always_trusts_no_verdict(monkeypatch):
    first = count_launches("fft_conv", "cuda")
    monkeypatch.setenv("LSWM_KERNELS_SELF_TEST", "always")
    assert [count_launches("fft_conv", "cuda") for _ in range(2)] == [first] * 2


def test_unset_means_on_and_a_typo_is_an_error(monkeypatch):
    with emulate(edit=miscompiled("cuda:conv")):
        del os.environ["LSWM_KERNELS_SELF_TEST"]
        with pytest.raises(RuntimeError, match="failed its self-test"):
            check("fft_conv", "cuda")
        os.environ["LSWM_KERNELS_SELF_TEST"] = "off"
        with pytest.raises(ValueError, match="LSWM_KERNELS_SELF_TEST must be one of"):
            check("fft_conv", "cuda")


@pytest.mark.parametrize(
    ("operator", "faults", "successor", "last"),
    [
        ("lswm", ["cuda:lswm_forward"], "triton", "cuda:lswm_backward"),
        ("lswm", ["cuda:lswm_backward"], "triton", "triton:lswm_backward"),
        ("lswm", ["cuda:lswm_forward", "triton:lswm_forward"], "torch", "cuda:lswm_backward"),
        ("lswm", ["cuda:lswm_backward", "triton:lswm_backward"], "torch", "cuda:lswm_forward"),
        ("fft_conv", ["cuda:conv_forward"], "torch", "cuda:conv_tap_gradients"),
        ("fft_conv", ["cuda:conv_tap_gradients"], "torch", "cuda:conv_forward"),
    ],
)
def test_an_unsound_kernel_gives_way_to_the_next_backend(operator, faults, successor, last):
    edit = miscompiled(*faults)
    with without_self_test(), emulate(edit=edit), pytest.raises(AssertionError):
        check(operator, None)
    for process in ("the one that tests", "a later one"):
        restart()
        with emulate(edit=edit) as gpu, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(operator, None), check(operator, None)
        messages = [str(warning.message) for warning in caught]
        assert len(messages) == len(faults), process
        assert f'using its "{successor}" backend' in messages[-1] and "delete" in messages[-1]
    assert launched(gpu)[-1] == last and not set(launched(gpu)) & set(faults)
    assert not gpu.trial_launches


@each_path
def test_a_named_backend_raises(operator, backend):
    edit = miscompiled(f"{backend}:lswm_backward", f"{backend}:conv_backward")
    with emulate(edit=edit), pytest.raises(RuntimeError, match=f'backend="{backend}".*self-test'):
        check(operator, backend)


def test_a_fault_in_the_kernel_that_sums_the_weights_gradient_is_found():
    problem = recurrence.random_problem(2, 3, 24, dtype=torch.bfloat16)

    def edit(ptx):  # the transposed operand is loaded as it lies
        return ptx.replace(".trans", "") if ".entry lswm_gradients" in ptx else ptx

    with (
        emulate(edit=edit),
        pytest.raises(RuntimeError, match="the weight's gradient has an error"),
    ):
        problem.solve(recurrence.Backend("cuda"))


def test_a_refused_launch_is_not_remembered():
    refused = mock.patch.object(driver, "launch", side_effect=cuda.CudaError("too large"))
    with emulate(), refused, pytest.warns(UserWarning, match="too large"):
        check("fft_conv", None)
    restart()
    count_launches("fft_conv", "cuda")


def test_after_a_crash_the_next_process_avoids_the_kernel():
    error = cuda.CudaError("CUDA_ERROR_ILLEGAL_ADDRESS")
    with (
        emulate(),
        mock.patch.object(driver, "launch", side_effect=error),
        mock.patch.object(devices, "synchronize", side_effect=[None, error]),
        pytest.raises(RuntimeError, match="Start the program again"),
    ):
        check("fft_conv", None)
    restart()
    with emulate() as gpu, pytest.warns(UserWarning, match="ILLEGAL_ADDRESS"):
        check("fft_conv", None)
    assert "cuda:conv_forward" not in launched(gpu)


def test_a_kernel_that_triton_cannot_build_gives_way():
    error = triton.runtime.errors.PTXASError("no such register")
    with (
        emulate(replace(MI300X, arch="gfx90a")),
        mock.patch.object(triton.JITFunction, "run", side_effect=error),
        pytest.warns(UserWarning, match="no such register"),
    ):
        check("lswm", None)


@pytest.mark.parametrize("multiprocessors", [132, 14])
@pytest.mark.parametrize(("arithmetic", "width"), [("16-bit", 192), ("16-bit", 1024), ("fp32", 96)])
def test_tritons_trials_fit_the_gpu_and_fill_the_pipeline(multiprocessors, arithmetic, width):
    limits = replace(H100, multiprocessors=multiprocessors)
    for tiling in triton_plan.candidates(limits, arithmetic, width):
        kernel = triton_backend._Kernel(False, torch.bfloat16, tiling, plain=False)
        with mock.patch.object(trial, "trial", lambda form, sizes, *_: sizes):
            tested = triton_backend._trial(kernel, limits, None).width
        assert tiling.parts(tested) <= multiprocessors
        slices, needed = (tiling.padded(each) // tiling.depth for each in (tested, width))
        assert slices >= min(needed, 1 if tiling.resident else tiling.stages + 1)


def test_running_out_of_memory_is_no_verdict():
    with emulate():
        full = mock.patch.object(
            driver, "launch", side_effect=torch.OutOfMemoryError("Out of memory")
        )
        with full, pytest.raises(torch.OutOfMemoryError):
            check("fft_conv", None)
        check("fft_conv", "cuda")


def test_a_graph_capture_postpones_it():
    with without_self_test():
        served = count_launches("fft_conv", "cuda")
    capturing = mock.patch.object(devices, "is_capturing", lambda device: True)
    with capturing, pytest.warns(UserWarning, match="run the same call once before"):
        assert count_launches("fft_conv", "cuda") == served
    assert count_launches("fft_conv", "cuda") > served
    with capturing, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert count_launches("fft_conv", "cuda") == served


@contextlib.contextmanager
def unusual_settings():
    torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")


@each_path
def test_it_neither_reads_nor_changes_the_users_settings(monkeypatch, operator, backend):
    trials = []
    with emulate(), mock.patch.object(self_test, "_test", lambda _, make, key: trials.append(make)):
        check(operator, backend)
    assert len(trials) == 2
    for make_trial in trials:
        with without_self_test(), emulate():
            expected, random_state = make_trial(), torch.get_rng_state()
            with unusual_settings():
                made = make_trial()
                assert self_test.find_fault(made) == ""
        assert torch.equal(torch.get_rng_state(), random_state)
        assert made.limits == expected.limits
        assert all(torch.equal(made.exact[name], x) for name, x in expected.exact.items())


def test_one_wrong_element_or_a_second_answer_is_a_fault():
    exact = torch.randn(10**6, dtype=torch.float64)
    rounded = exact.bfloat16()

    def fault(*results):
        runs = iter({"y": y} for y in results)
        return self_test.find_fault(self_test.Trial(runs.__next__, {"y": exact}, {"y": 0.02}))

    def with_element(value):
        return rounded.index_fill(0, exact.abs().argmax(), value)

    assert fault(rounded, rounded) == ""
    assert "error" in fault(with_element(0), with_element(0))
    assert "error" in fault(with_element(torch.nan), with_element(torch.nan))
    assert "differs" in fault(rounded, with_element(0))
