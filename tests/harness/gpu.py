"""Makes the CPU pass for a GPU, for the CUDA and the Triton backend alike."""

import contextlib

from tests.harness import cuda_emulator, triton_interpreter
from tests.harness.targets import H100


@contextlib.contextmanager
def emulate(limits=H100, seed=0, **options):
    with triton_interpreter.emulate(limits), cuda_emulator.emulate(limits, seed, **options) as gpu:
        yield gpu
