"""Machine code for each target: within its limits, without spills, and not much too long."""

import numpy as np
import pytest
import torch

from tests.conv.cuda_backend.dry_run import kernels
from tests.conv.problems import GPU_DTYPES
from tests.harness.cuda_compile import compile_for, mix
from tests.harness.targets import A100, B200, H100, NVIDIA, RTX_4090, RTX_5090

pytestmark = pytest.mark.compile

each_gpu = pytest.mark.parametrize("limits", NVIDIA, ids=lambda limits: f"sm_{limits.arch}")
# From the size of the transform: length, taps, circular.
FRAMINGS = {
    "exact": lambda size: (size, size, False),
    "padded": lambda size: (size - 2, size - 2, False),
    "padded-odd": lambda size: (size - 1, size - 1, False),
    "sliding": lambda size: (size + size // 2, size // 2, False),
    "sliding-odd": lambda size: (size + size // 2 - 1, size // 2, False),
    "circular": lambda size: (size, size, True),
    "circular-odd": lambda size: (size - 17, size - 17, True),
    "packed": lambda size: (size, size, False),
}


def call(limits, log_size, framing="exact", dtype=torch.bfloat16, sharers=1, activation=None):
    length, taps, circular = FRAMINGS[framing](2**log_size)
    options = dtype, circular, sharers, framing == "packed"
    return kernels(limits, (1, sharers, length), taps, *options, activation=activation)


def assert_no_spills(launched, limits):
    assert [kernel for kernel in launched if compile_for(kernel, limits).stack] == []


@each_gpu
def test_the_headline_size(limits):
    assert_no_spills(call(limits, 11), limits)


@pytest.mark.parametrize("log_size", [6, 9, 12, 14, 17])
def test_each_size_for_sm_90(log_size):
    assert_no_spills(call(H100, log_size), H100)


@pytest.mark.parametrize(
    ("limits", "log_size", "framing", "dtype"),
    [
        (A100, 14, "padded-odd", torch.float16),
        (RTX_4090, 13, "exact", torch.bfloat16),
        (B200, 12, "circular", torch.float32),
        (RTX_5090, 12, "sliding-odd", torch.float16),
    ],
    ids=["sm_80", "sm_89", "sm_100", "sm_120"],
)
def test_crowded_kernels_for_the_other_targets(limits, log_size, framing, dtype):
    assert_no_spills(call(limits, log_size, framing, dtype), limits)


def test_documents_where_registers_are_scarce():
    launched = call(H100, 12, "packed", activation="silu")
    assert_no_spills([x for x in launched if dict(x.defines).get("LOG_SIZE", 12) == 12], H100)


@each_gpu
def test_the_direct_sums(limits):
    launched = kernels(limits, (8, 64, 2048), 4, activation="silu", channel_last=True)
    assert_no_spills(launched, limits)


@pytest.mark.exhaustive
@each_gpu
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 2048), (1, 63, 2047)], ids=["vectors", "odd"])
@pytest.mark.parametrize(("taps", "reverse"), [(4, 0), (7, 0), (9, 7), (32, 0)])
def test_every_direct_sum(limits, taps, reverse, shape, channel_last, packed, activation, dtype):
    options = {"reverse": reverse, "activation": activation, "channel_last": channel_last}
    if limits.shared_memory < 2**17 and dtype == torch.float32 and taps == 32:
        taps = 16  # no longer filter fits
    launched = kernels(limits, shape, taps, dtype, packed=packed, **options, plan="direct")
    assert_no_spills(launched, limits)


@pytest.mark.exhaustive
@each_gpu
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("sharers", [1, 2])
@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
@pytest.mark.parametrize("log_size", range(6, 23))
def test_every_specialisation(limits, log_size, activation, framing, dtype, sharers):
    assert_no_spills(call(limits, log_size, framing, dtype, sharers, activation), limits)


@pytest.mark.parametrize(("name", "most", "barriers"), [("forward", 105, 2), ("backward", 225, 6)])
def test_instructions_for_each_output_at_2048(name, most, barriers):
    """The count includes the ungated loads and stores, which a gated call branches around."""
    (kernel,) = (kernel for kernel in call(H100, 11) if kernel.name == f"conv_{name}")
    loop = max(compile_for(kernel, H100).loops(), key=len)
    assert len(loop) <= most * 16
    assert mix(loop)["BAR"] <= barriers
    assert not {"ATOM", "ATOMG", "ATOMS", "RED", "REDG", "LD", "ST"} & set(mix(loop))


def test_the_image_holds_twiddles_rounded_once_from_float64():
    """This is the last table for 2,048 points."""
    (kernel,) = (kernel for kernel in call(H100, 11) if kernel.name == "conv_forward")
    angles = np.array([0.25])  # each node of the tree is X^m − exp(2πi·angle)
    levels = []
    for _ in range(11):
        levels.append(np.exp(1j * np.pi * angles))
        angles = np.stack([angles / 2, angles / 2 + 0.5], 1).flatten()
    slots = np.hstack([level.reshape(128, -1)[:, ::2] for level in levels[7:]])
    table = slots.reshape(128, 4, 2).transpose(1, 0, 2).astype(np.complex64)
    assert table.tobytes() in compile_for(kernel, H100).image
