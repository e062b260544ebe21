"""The `lswm-kernels` program."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from lswm_kernels.cli import bench, check, sample, train, tune

_INTERRUPTED = 130  # the status that a shell gives a program that Ctrl-C ended


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    _make_printing_safe()
    parser = _Parser(
        prog="lswm-kernels", description="Fused LSWM and long-convolution kernels for PyTorch."
    )
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in {"train": train, "sample": sample, "bench": bench, "tune": tune}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    command = commands.add_parser("check", help=check.__doc__, description=check.__doc__)
    command.set_defaults(run=lambda _: check.run())
    arguments = parser.parse_args(argv)

    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(f"lswm-kernels {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (OSError, ValueError, RuntimeError, ArithmeticError, MemoryError) as error:
        if sys.flags.dev_mode:
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        print(f"lswm-kernels {arguments.command}: error: {reason}", file=sys.stderr)
        _drop_unwritable_output()
        return 1


def _make_printing_safe() -> None:
    """A stream may be closed, and a file name or a sample may hold what it cannot encode."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _drop_unwritable_output() -> None:
    """Python would otherwise try to write it again at exit, and report that too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
