"""The GPUs that kernels are planned and compiled for."""

from lswm_kernels.runtime.devices import GpuLimits

KIB, MIB = 2**10, 2**20

A100 = GpuLimits(80, 108, 163 * KIB, 40 * MIB)
RTX_4090 = GpuLimits(89, 128, 99 * KIB, 72 * MIB)
H100 = GpuLimits(90, 132, 227 * KIB, 50 * MIB)
B200 = GpuLimits(100, 148, 227 * KIB, 126 * MIB)
RTX_5090 = GpuLimits(120, 170, 99 * KIB, 96 * MIB)
MI300X = GpuLimits("gfx942", 304, 64 * KIB, 4 * MIB)

NVIDIA = (A100, RTX_4090, H100, B200, RTX_5090)


def resident_clusters(limits, blocks=16):
    """A cluster lies within one group of multiprocessors, and a group has up to 18."""
    groups, rest = divmod(limits.multiprocessors, 18)
    return groups * (18 // blocks) + rest // blocks
