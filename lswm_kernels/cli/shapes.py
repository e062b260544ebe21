"""The arguments by which `bench` and `tune` take an operator and a shape."""

import argparse

import torch

from lswm_kernels.bench import conv, recurrence
from lswm_kernels.cli import options

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def add_operators(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    """Returns each operator's parser, for the command to add its own arguments to."""
    operators = parser.add_subparsers(required=True, dest="operator")
    lswm = operators.add_parser("lswm", help="the recurrence")
    _add_shared_arguments(lswm, batch_size=32, length=1024, width=128)
    options.adder(lswm)("--heads", type=options.count, default=1, metavar="N", help="(default: 1)")

    fft_conv = operators.add_parser("conv", help="the long convolution")
    _add_shared_arguments(fft_conv, batch_size=8, length=4096, width=256)
    add = options.adder(fft_conv)
    add("--taps", type=options.count, metavar="N", help="(default: the length)")
    add("--circular", action="store_true", help="(default: causal)")
    add("--ungated", action="store_true", help="leave out both gates")
    return [lswm, fft_conv]


def _add_shared_arguments(
    parser: argparse.ArgumentParser, batch_size: int, length: int, width: int
) -> None:
    add = options.adder(parser)
    for flag, size, meaning in [
        ("--batch-size", batch_size, "rows"),
        ("--length", length, "positions in a row"),
        ("--width", width, "features at a position, over all heads"),
    ]:
        add(
            flag, type=options.count, default=size, metavar="N", help=f"{meaning} (default: {size})"
        )
    add("--dtype", choices=[*_DTYPES, *_DTYPES.values()], help="(default: bf16 on a GPU, or fp32)")
    add("--forward-only", action="store_true", help="(default: forward and backward)")
    options.add_device(parser)
    add("--backend", help="(default: the fastest)")


def recurrence_shape(arguments: argparse.Namespace, device: torch.device) -> recurrence.Shape:
    head_width, remainder = divmod(arguments.width, arguments.heads)
    if remainder:
        raise ValueError(f"--heads must divide --width, {arguments.width}, got {arguments.heads}")
    sizes = (arguments.batch_size, arguments.length, arguments.heads, head_width)
    return recurrence.Shape(_dtype(arguments, device), *sizes)


def conv_shape(arguments: argparse.Namespace, device: torch.device) -> conv.Shape:
    if arguments.taps and arguments.taps > arguments.length:
        raise ValueError(f"--taps must be at most --length, {arguments.length}")
    sizes = (arguments.batch_size, arguments.width, arguments.length)
    kind = (not arguments.ungated, arguments.circular, arguments.taps)
    return conv.Shape(*sizes, _dtype(arguments, device), *kind)


def _dtype(arguments: argparse.Namespace, device: torch.device) -> torch.dtype:
    name = arguments.dtype or ("bf16" if device.type == "cuda" else "fp32")
    return getattr(torch, _DTYPES.get(name, name))
