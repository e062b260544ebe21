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
from lswm_kernels.cli import files, options, shapes

_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for operator in shapes.add_operators(parser):
        _add_own_arguments(operator)


def _add_own_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.adder(parser)
    add("--compile", action="store_true", help="add the rivals that torch.compile must build")
    add(
        "--seconds",
        type=options.rate,
        default=1,
        metavar="X",
        help="how long each method is timed for (default: 1)",
    )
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
    case_of = _recurrence if arguments.operator == "lswm" else _convolution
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
            measure(case_of(arguments, device), device, arguments.seconds, store)
    finally:  # Ctrl-C during a rival's slow build still prints the other results
        if latest and arguments.json == _STDOUT:
            print(as_json())
        elif latest:
            print(tables.describe(environment), tables.TIMINGS_LEGEND, "", sep="\n")
            print(tables.timings([latest], aligned=True), end="")
    if failure := our_failure(latest):
        raise RuntimeError(failure)
    return 0


def _recurrence(arguments: argparse.Namespace, device: torch.device) -> Case:
    shape = shapes.recurrence_shape(arguments, device)
    inputs = recurrence.Inputs.random(shape, device, backward=not arguments.forward_only)
    recurrence.chosen_backend(inputs, arguments.backend)  # refuses at once
    case = recurrence.beside_rivals(inputs, arguments.backend)
    case.methods.update(recurrence.rivals_to_build(inputs, arguments.compile))
    return case


def _convolution(arguments: argparse.Namespace, device: torch.device) -> Case:
    inputs = conv.Inputs.random(shapes.conv_shape(arguments, device), device)
    conv.chosen_backend(inputs, arguments.backend)  # refuses at once
    backward = not arguments.forward_only
    case = conv.beside_rivals(inputs, backward, arguments.compile, arguments.backend)
    ours, *rivals = case.methods.items()
    reference = "reference", partial(conv.ours, inputs, backward, "reference")
    return replace(case, methods=dict([ours, reference, *rivals]))
