"""The named tuples that are passed to the kernels agree with the C++ side."""

import pytest

from lswm_kernels.conv.backends.cuda import arguments, direct, packed
from tests.c_structs import assert_cuda_structs, assert_kernel_parameters
from tests.conv.cuda_backend.dry_run import kernels
from tests.harness.targets import H100


def test_parameters():
    launched = kernels(H100, (1, 1, 2**15)) + kernels(H100, (1, 1, 2**15), plan="fft65536")
    launched += kernels(H100, (1, 1, 2**16))
    for kernel in launched:
        name = kernel.name.removeprefix("conv_").title().replace("_", "")
        name = {"Halves": "Forward", "HalfSpectra": "Spectrum"}.get(name, name)
        assert_kernel_parameters(kernel, getattr(arguments, name))
    assert len({kernel.name for kernel in launched}) == 11


@pytest.mark.compile
def test_structs():
    spectrum, _, backward, _ = kernels(H100, (1, 1, 64))
    assert_cuda_structs(spectrum, {"ChannelTaps": arguments.ChannelTaps})
    names = "BackwardRows", "Output", "Windows", "OwnSkips"
    assert_cuda_structs(backward, {name: getattr(arguments, name) for name in names})


@pytest.mark.compile
def test_the_structs_of_the_direct_sums_and_of_documents():
    short, _ = kernels(H100, (1, 32, 128), taps=4)
    assert_cuda_structs(short, {"Strided": direct.Strided, "Tiling": direct.Tiling})
    sort, forward, backward, _ = kernels(H100, (1, 1, 64), packed=True)
    assert_cuda_structs(sort, {"Buckets": packed.Buckets})
    assert_cuda_structs(forward, {"Operands": packed.ForwardOperands})
    assert_cuda_structs(backward, {"Operands": packed.BackwardOperands})
