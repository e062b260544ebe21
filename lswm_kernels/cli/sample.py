"""Print text from a model that `train --save` stored."""

import argparse
import math
import os
from pathlib import Path

import torch

from lswm_kernels.cli import options
from lswm_kernels.cli.models import TEMPERATURE
from lswm_kernels.cli.run_file import RunFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.adder(parser)
    add("file", type=Path, metavar="FILE")
    add(
        "--prompt",
        action=options.Single,
        default="",
        metavar="TEXT",
        help="text to continue (default: a new line)",
    )
    add("--length", type=options.count, default=500, metavar="N", help="bytes (default: 500)")
    add(
        "--temperature",
        type=temperature,
        default=TEMPERATURE,
        metavar="X",
        help="0 takes the likeliest byte each time (default: %(default)s)",
    )
    add("--seed", type=options.seed, default=0, help="(default: %(default)s)")
    options.add_device(parser)


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, got {text}")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    device = options.device(arguments.device)
    model = RunFile(arguments.file).trained_model().to(device)
    prompt = os.fsencode(arguments.prompt)
    torch.manual_seed(arguments.seed)
    tokens = torch.tensor([list(prompt or b"\n")], device=device)
    continuation = model.decoder(1).sample(tokens, arguments.length, arguments.temperature)
    print((prompt + bytes(continuation[0].tolist())).decode(errors="replace"))
    return 0
