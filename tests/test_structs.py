"""Named tuples as C structs, and the check that keeps the two sides alike."""

import struct
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from lswm_kernels.runtime.cuda import CudaError, Kernel
from lswm_kernels.runtime.structs import pack
from tests.c_structs import assert_cpu_structs, assert_cuda_structs

HEADER = """
struct Inner { float* data; long long size; };
struct Outer { Inner inner; double scale; };
"""


class Inner(NamedTuple):
    data: Tensor | None
    size: int


def outer(*fields):
    return NamedTuple("Outer", fields)


RIGHT = outer(("inner", Inner), ("scale", float))
WRONG = {
    "order": outer(("scale", float), ("inner", Inner)),
    "name": outer(("inner", Inner), ("gain", float)),
    "type": outer(("inner", Inner), ("scale", int)),
    "size": outer(("inner", Inner)),
}


def test_fields_are_packed_in_order():
    tensor = torch.ones(2)
    packed = pack((Inner(tensor, -3), Inner(None, True), 0.5))
    assert struct.unpack("4qd", packed) == (tensor.data_ptr(), -3, 0, 1, 0.5)


@pytest.mark.parametrize("side", ["cpu", pytest.param("cuda", marks=pytest.mark.compile)])
def test_the_check_notices_each_kind_of_difference(side, tmp_path):
    header = tmp_path / "structs.h"
    header.write_text(HEADER)

    def check(structure):
        if side == "cpu":
            return assert_cpu_structs(header, {"Outer": structure})
        return assert_cuda_structs(Kernel(str(header), "none", (), 32), {"Outer": structure})

    check(RIGHT)
    for structure in WRONG.values():
        with pytest.raises((AssertionError, CudaError)):
            check(structure)
