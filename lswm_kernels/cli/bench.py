"""Check and time one shape beside the reference and the rivals present."""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lswm_kernels.bench import conv, recurrence, tables
from lswm_kernels.bench.measure import Case, fair_conditions, measure, our_failure
from lswm_kernels.cli import files, options

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operators = parser.add_subparsers(required=True, dest="operator")
    lswm = operators.add_parser("lswm", help="the recurrence")
    _add_shared_arguments(lswm, batch_size=32, length=1024, width=128)
    options.adder(lswm)("--heads", type=options.count, default=1, metavar="N", help="(default: 1)")
    lswm.set_defaults(case=_recurrence)

    fft_conv = operators.add_parser("conv", help="the long convolution")
    _add_shared_arguments(fft_conv, batch_size=8, length=4096, width=256)
    add = options.adder(fft_conv)
    add("--taps", type=options.count, metavar="N", help="(default: the length)")
    add("--circular", action="store_true", help="(default: causal)")
    add("--ungated", action="store_true", help="leave out both gates")
    fft_conv.set_defaults(case=_convolution)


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
    add("--compile", action="store_true", help="add the rivals that torch.compile must build")
    add(
        "--seconds",
        type=options.rate,
        default=1,
        metavar="X",
        help="how long each method is timed for (default: 1)",
    )
    options.add_device(parser)
    add("--backend", help="(default: the fastest)")
    add(
        "--json",
        action=options.Single,
        type=Path,
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="store the results as JSON; with no FILE, print that in place of the table",
    )


def run(arguments: argparse.Namespace) -> int:
    to_file = arguments.json not in (None, _STDOUT)
    if to_file:
        files.check_writable(arguments.json)
    device = options.device(arguments.device)
    name = arguments.dtype or ("bf16" if device.type == "cuda" else "fp32")
    dtype = getattr(torch, _DTYPES.get(name, name))
    environment = tables.environment(device)

    latest: dict[str, Any] = {}

    def as_json() -> str:
        return json.dumps({"environment": environment, "cases": [latest]}, indent=1)

    def store(measured: dict[str, Any]) -> None:
        latest.update(measured)
        if to_file:
            arguments.json.write_text(as_json() + "\n")

    torch.manual_seed(0)
    try:
        with fair_conditions():
            measure(arguments.case(arguments, device, dtype), device, arguments.seconds, store)
    finally:  # Ctrl-C during a rival's slow build still prints the other results
        if latest and arguments.json == _STDOUT:
            print(as_json())
        elif latest:
            print(tables.describe(environment), tables.TIMINGS_LEGEND, "", sep="\n")
            print(tables.timings([latest], aligned=True), end="")
    if failure := our_failure(latest):
        raise RuntimeError(failure)
    return 0


def _recurrence(arguments: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Case:
    head_width, remainder = divmod(arguments.width, arguments.heads)
    if remainder:
        raise ValueError(f"--heads must divide --width, {arguments.width}, got {arguments.heads}")
    sizes = (arguments.batch_size, arguments.length, arguments.heads, head_width)
    shape = recurrence.Shape(dtype, *sizes)
    inputs = recurrence.Inputs.random(shape, device, backward=not arguments.forward_only)
    recurrence.chosen_backend(inputs, arguments.backend)  # refuses at once
    case = recurrence.beside_rivals(inputs, arguments.backend)
    case.methods.update(recurrence.rivals_to_build(inputs, arguments.compile))
    return case


def _convolution(arguments: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Case:
    if arguments.taps and arguments.taps > arguments.length:
        raise ValueError(f"--taps must be at most --length, {arguments.length}")
    sizes = (arguments.batch_size, arguments.width, arguments.length)
    shape = conv.Shape(*sizes, dtype, not arguments.ungated, arguments.circular, arguments.taps)
    inputs = conv.Inputs.random(shape, device)
    conv.chosen_backend(inputs, arguments.backend)  # refuses at once
    backward = not arguments.forward_only
    case = conv.beside_rivals(inputs, backward, arguments.compile, arguments.backend)
    ours, *rivals = case.methods.items()
    reference = "reference", partial(conv.ours, inputs, backward, "reference")
    return replace(case, methods=dict([ours, reference, *rivals]))
