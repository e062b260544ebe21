"""The kinds of value that several commands take."""

import argparse
import math
import os

import torch


def count(text: str) -> int:
    if not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be at least 1 and below 2^31, got {text}")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def seed(text: str) -> int:
    if not -(2**63) <= int(text) < 2**64:
        raise argparse.ArgumentTypeError(f"must fit in 64 bits, got {text}")
    return int(text) % 2**64


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="(default: cuda where there is a GPU)"
    )


def device(kind: str | None) -> torch.device:
    """Under torchrun, each process gets its own GPU."""
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU, and torch finds none")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())
