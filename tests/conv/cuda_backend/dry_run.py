"""What the CUDA backend would launch for a call of any size, found without memory or a GPU."""

from unittest import mock

import torch

from lswm_kernels.conv.backends import cuda
from lswm_kernels.conv.backends.contract import Gradients, Operands
from lswm_kernels.runtime.cuda import driver
from tests.harness.gpu import emulate


def launches(limits, shape, taps=None, dtype=torch.bfloat16, circular=False):
    """(kernel, blocks, arguments) of each launch, forward and then backward, with both gates."""
    rows = torch.empty(shape, dtype=dtype, device="meta")
    kernel = torch.empty(shape[1], taps or shape[2], device="meta")
    tensors, made = (rows, kernel, None, rows, rows, None), []

    def record(kernel, device, blocks, arguments):
        made.append((kernel, blocks, arguments))

    with emulate(limits), mock.patch.object(driver, "launch", record):
        cuda.forward(Operands(*tensors), circular, rows)
        cuda.backward(Operands(*tensors), circular, rows, Gradients(*tensors))
    return made


def kernels(*arguments, **options):
    return list(dict.fromkeys(kernel for kernel, _, _ in launches(*arguments, **options)))
