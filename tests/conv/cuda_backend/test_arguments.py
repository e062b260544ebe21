"""The named tuples that are passed to the kernels agree with the C++ side."""

import pytest

from lswm_kernels.conv.backends.cuda import arguments
from tests.c_structs import assert_cuda_structs, assert_kernel_parameters
from tests.conv.cuda_backend.dry_run import kernels
from tests.harness.targets import H100


def test_parameters():
    launched = kernels(H100, (1, 1, 2**15))
    for kernel in launched:
        name = kernel.name.removeprefix("conv_").title().replace("_", "")
        assert_kernel_parameters(kernel, getattr(arguments, name))
    assert len(launched) == 8


@pytest.mark.compile
def test_structs():
    spectrum, forward, *_ = kernels(H100, (1, 1, 64))
    assert_cuda_structs(spectrum, {"Taps": arguments.Taps})
    structs = {
        "Gated<ELEMENT>": arguments.Gated,
        "Windows": arguments.Windows,
        "OwnSkips": arguments.OwnSkips,
    }
    assert_cuda_structs(forward, structs)
