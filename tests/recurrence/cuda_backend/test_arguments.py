"""The named tuples that are passed to the kernels agree with the C++ side."""

import pytest
import torch

from lswm_kernels.recurrence.backends.cuda import arguments, kernels
from tests.c_structs import assert_cuda_structs, assert_kernel_parameters
from tests.harness.targets import H100
from tests.recurrence.cuda_backend.variants import Variant

VARIANT = Variant(H100, torch.bfloat16, 32, 4)
FORWARD, BACKWARD = (VARIANT.sweep(backward, False, False) for backward in (False, True))


def test_parameters():
    assert_kernel_parameters(kernels.pack(VARIANT.layout, torch.float32), arguments.PackParameters)
    assert_kernel_parameters(FORWARD, arguments.ForwardParameters)
    assert_kernel_parameters(BACKWARD, arguments.BackwardParameters)


@pytest.mark.compile
def test_structs():
    structs = {
        "Sizes": arguments.Sizes,
        "PackedWeights": arguments.PackedWeights,
        "Sequence<Element>": arguments.Sequence,
        "TapePlanes": arguments.TapePlanes,
    }
    assert_cuda_structs(BACKWARD, structs)
