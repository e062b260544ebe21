"""The kinds of value that several commands take."""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch


class Setting(argparse.Action):
    """The last value counts, so that a script can override its own defaults, and it says so."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.get(self.dest, values) != values:
            self.repeated(parser, given[self.dest], values)
        given[self.dest] = values
        setattr(namespace, self.dest, values)

    def repeated(self, parser: argparse.ArgumentParser, first: Any, second: Any) -> None:
        flag = self.option_strings[0]
        print(f"{parser.prog}: {flag} {second} overrides {flag} {first}", file=sys.stderr)


class Single(Setting):
    """A file or a prompt. Whoever gives two expects both to be used, so that is refused."""

    def repeated(self, parser: argparse.ArgumentParser, first: Any, second: Any) -> None:
        flag = self.option_strings[0]
        parser.error(f"{flag} takes one value, got {str(first)!r} and {str(second)!r}")


def adder(parser: argparse.ArgumentParser) -> Callable[..., argparse.Action]:
    """`parser.add_argument`, for options that drop no value in silence when they are repeated."""
    return functools.partial(parser.add_argument, action=Setting)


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
    adder(parser)("--device", choices=("cpu", "cuda"), help="(default: cuda where there is a GPU)")


def device(kind: str | None) -> torch.device:
    """Under torchrun, each process gets its own GPU."""
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU, and torch finds none")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())
