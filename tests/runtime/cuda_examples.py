from pathlib import Path

from lswm_kernels.runtime.cuda import Kernel

SOURCE = Path(__file__).parent / "kernels" / "examples.cu"


def example(name, threads=128, shared_memory=1024, cluster=1, **defines):
    return Kernel(str(SOURCE), name, (*defines.items(),), threads, shared_memory, cluster)
