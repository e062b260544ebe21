"""Loads the CPU library, and compiles and launches CUDA. Knows nothing of the operators."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
