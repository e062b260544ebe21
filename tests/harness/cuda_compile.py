"""Compiles a CUDA kernel as a launch would, and reads a kernel's resources and machine code."""

import functools
import re
import subprocess
import tempfile
from collections import Counter, namedtuple

import pytest

from lswm_kernels.runtime.cuda import compiler

# An opcode is like LDS.128. The control bits hold the stall count and the scoreboards.
Instruction = namedtuple("Instruction", ["address", "opcode", "text", "control"])
_LINES = r"/\*([0-9a-f]{4,})\*/\s+((?:@\S+\s+)?([\w.]+).*?)\s*;.*\s+/\* (\w+)"


class Compiled:
    def __init__(self, image, name, dynamic_shared_memory):
        self.image = image
        pattern = rf"Function {name}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
        # For each thread. The stack's bytes hold spills, and arrays that left the registers.
        self.registers, self.stack, static = map(
            int, re.search(pattern, self._dump("-res-usage")).groups()
        )
        # From sm_90, the report includes the 1 KiB that the system keeps.
        self.shared_memory = dynamic_shared_memory + max(0, static - 1024)

    @functools.cached_property
    def instructions(self):
        found = re.findall(_LINES, self._dump("-sass"))
        return [
            Instruction(int(at, 16), op, text, int(bits, 16) >> 41) for at, text, op, bits in found
        ]

    def loops(self):
        """For each backward branch, the instructions from its target to it."""
        code = self.instructions
        spans = [(int(i.text.split()[-1], 16), i.address) for i in code if i.opcode[:3] == "BRA"]
        return [
            [i for i in code if start <= i.address <= end] for start, end in spans if start < end
        ]

    def _dump(self, option):
        tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self.image)
            beside_nvdisasm = {"PATH": tool.removesuffix("cuobjdump")}
            return subprocess.check_output(
                [tool, option, file.name], text=True, stderr=subprocess.DEVNULL, env=beside_nvdisasm
            )


def mix(instructions):
    """Counts instructions by opcode, without modifiers."""
    return Counter(instruction.opcode.split(".")[0] for instruction in instructions)


@functools.cache
def compile_for(kernel, limits):
    """Fails if `kernel` could not launch within `limits`; skips if the tools are not installed."""
    pytest.importorskip("cuda.bindings.nvrtc")
    image = compiler.image(kernel, limits.arch)
    if not image.startswith(b"\x7fELF"):
        pytest.skip(f"NVRTC {compiler.version()} is older than sm_{limits.arch}")
    compiled = Compiled(image, kernel.name, kernel.shared_memory)
    # Each of an SM's four schedulers has 512 registers a lane, and gives them out in eights.
    assert -(-compiled.registers // 8) * 8 * -(-kernel.threads // 128) <= 512, kernel
    assert compiled.shared_memory <= limits.shared_memory, (kernel, compiled.shared_memory)
    assert kernel.cluster == 1 or limits.arch >= 90, kernel
    return compiled
