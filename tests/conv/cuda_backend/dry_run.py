"""What the CUDA backend would launch for a call of any size, found without memory or a GPU."""

import os
from unittest import mock

import torch

from lswm_kernels.conv.backends import cuda as backend
from lswm_kernels.conv.backends.contract import Call, Gradients
from lswm_kernels.conv.backends.cuda.plan import Choice
from lswm_kernels.runtime.cuda import driver
from tests.harness.gpu import emulate


def launches(
    limits,
    shape,
    taps=None,
    dtype=torch.bfloat16,
    circular=False,
    sharers=1,
    packed=False,
    *,
    reverse=0,
    activation=None,
    channel_last=False,
    gated=True,
    plan=None,
    directions=(False, True),
):
    """(kernel, blocks, arguments) of each launch. A direction says whether it is the backward."""
    samples, channels, length = shape

    def new(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def operands():
        rows = [
            new(samples, length, channels, dtype=dtype).mT
            if channel_last
            else new(*shape, dtype=dtype)
            for _ in range(3)
        ]
        filters, gates = channels // sharers, rows[1:] if gated else (None, None)
        reverse_kernel = new(filters, reverse) if reverse else None
        return rows[0], new(filters, taps or length), new(channels), *gates, reverse_kernel

    y, bias, made = new(*shape, dtype=dtype), None if activation is None else new(channels), []
    resets = torch.zeros(samples, length, dtype=torch.bool) if packed else None
    call = Call(*operands(), circular, resets, bias, activation)

    def record(kernel, device, blocks, arguments):
        made.append((kernel, blocks, arguments))

    no_self_test = mock.patch.dict(os.environ, LSWM_KERNELS_SELF_TEST="0")
    with no_self_test, emulate(limits), mock.patch.object(driver, "launch", record):
        if False in directions:
            backend.forward(call, y, Choice(plan))
        if True in directions:
            backend.backward(call, y, Gradients(*operands(), bias), Choice(plan))
    return made


def kernels(*arguments, **options):
    return list(dict.fromkeys(kernel for kernel, _, _ in launches(*arguments, **options)))
