"""Lays out named tuples as the C structs that the CPU and CUDA kernels take.

Every field is 8 bytes wide, so there is no padding. A tensor or None is a pointer, an int or a bool
is an int64, a float is a double, and a tuple is a struct within the struct.
"""

import struct
from array import array
from typing import Any

from torch import Tensor


def pack(structure: tuple[Any, ...]) -> bytes:
    """The struct's bytes. They point into the tensors, so keep `structure` until the call ends."""
    return array("q", _words(structure, [])).tobytes()


def _words(structure: tuple[Any, ...], words: list[int]) -> list[int]:
    for field in structure:
        if (kind := type(field)) is int or kind is bool:
            words.append(field)
        elif kind is Tensor:
            words.append(field.data_ptr())
        elif field is None:
            words.append(0)
        elif issubclass(kind, tuple):
            _words(field, words)
        elif issubclass(kind, float):
            words += struct.unpack("q", struct.pack("d", field))
        else:
            words.append(field.data_ptr() if isinstance(field, Tensor) else field)
    return words
