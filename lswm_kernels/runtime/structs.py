"""Lays out named tuples as the C structs that the CPU and CUDA kernels take.

Every field is 8 bytes wide, so there is no padding. A tensor or None is a pointer, an int or a bool
is an int64, a float is a double, and a tuple is a struct within the struct.
"""

import struct
from typing import Any

from torch import Tensor


def pack(structure: tuple[Any, ...]) -> bytes:
    """The struct's bytes. They point into the tensors, so keep `structure` until the call ends."""
    words: list[int] = []
    _flatten(structure, words)
    return struct.pack(f"{len(words)}q", *words)


def _flatten(structure: tuple[Any, ...], words: list[int]) -> None:
    for field in structure:
        if type(field) is int:
            words.append(field)
        elif field is None:
            words.append(0)
        elif isinstance(field, tuple):
            _flatten(field, words)
        elif isinstance(field, Tensor):
            words.append(field.data_ptr())
        elif isinstance(field, float):
            words += struct.unpack("q", struct.pack("d", field))
        else:
            words.append(field)
