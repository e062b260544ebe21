"""What the CUDA backend would launch for a call of any size, found without memory or a GPU."""

import os
from unittest import mock

import torch

from lswm_kernels.conv.backends import cuda as backend
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.runtime.cuda import driver
from tests.harness.gpu import emulate


def launches(
    limits, shape, taps=None, dtype=torch.bfloat16, circular=False, sharers=1, packed=False
):
    """(kernel, blocks, arguments) of each launch, forward and then backward, with both gates."""
    rows = torch.empty(shape, dtype=dtype, device="meta")
    kernel = torch.empty(shape[1] // sharers, taps or shape[2], device="meta")
    skip = torch.empty(shape[1], device="meta")
    resets = torch.zeros(shape[0], shape[2], dtype=torch.bool) if packed else None
    tensors, made = (rows, kernel, skip, rows, rows, None), []

    def record(kernel, device, blocks, arguments):
        made.append((kernel, blocks, arguments))

    no_self_test = mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST="0")
    with no_self_test, emulate(limits), mock.patch.object(driver, "launch", record):
        backend.forward(Call(*tensors, circular, resets), rows)
        backend.backward(Call(*tensors, circular, resets), rows, Gradients(*tensors))
    return made


def kernels(*arguments, **options):
    return list(dict.fromkeys(kernel for kernel, _, _ in launches(*arguments, **options)))
