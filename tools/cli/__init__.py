"""The ``trtsplit`` command. Heavy imports wait until a command runs, so ``--help`` is instant."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata

from trtsplit.errors import TrtsplitError, summary
from trtsplit.tools.cli import compile_commands, report_commands
from trtsplit.tools.cli.flags import ERROR


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trtsplit", description="Cut a PyTorch model into TensorRT engines and PyTorch segments."
    )
    parser.add_argument("--version", action="version", version=f"trtsplit {metadata.version('trtsplit')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report_commands.add_commands(commands)
    compile_commands.add_commands(commands)
    for command in commands.choices.values():
        command.allow_abbrev = False  # a later flag would break a script that abbreviates
        command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show the debug log and full traces"
        )
    return parser


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + super().format(record)


@contextlib.contextmanager
def _logging(level: int) -> Iterator[None]:
    log, handler = logging.getLogger("trtsplit"), logging.StreamHandler()
    handler.setFormatter(_Format())
    before = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        with _logging(logging.DEBUG if args.verbose else logging.WARNING if args.quiet else logging.INFO):
            code: int = args.run(args)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if args.verbose:
            traceback.print_exc()
        known = isinstance(error, TrtsplitError | OSError)
        print(f"error: {error if known else summary(error) + ' (-v shows the trace)'}", file=sys.stderr)
        return ERROR
