"""The named tuples that are passed to the kernels agree with the C++ structs."""

import pytest
import torch

from lswm_kernels.recurrence.backends.cuda import arguments, kernels
from tests.c_structs import assert_cuda_structs
from tests.harness.targets import H100
from tests.recurrence.cuda_backend.variants import Variant

VARIANT = Variant(H100, torch.bfloat16, 32, 4)
KERNELS = {
    "Matrices": kernels.pack(VARIANT.layout, torch.float32),
    "ForwardCall": VARIANT.sweep(backward=False),
    "BackwardCall": VARIANT.sweep(backward=True),
    "InputsCall": kernels.inputs(torch.float32, torch.bfloat16),
    "GradientsCall": kernels.gradients(1),
}


@pytest.mark.compile
@pytest.mark.parametrize("name", KERNELS)
def test_structs(name):
    assert_cuda_structs(KERNELS[name], {name: getattr(arguments, name)})
