"""Parses the command line and reports errors."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gradkiln import CompileError, __version__
from gradkiln.cli import cache, demo, dump
from gradkiln.cli.errors import CommandError
from gradkiln.codegen.cpu.target import host_target


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradkiln", description="A graph compiler with a PyTorch-style front-end.")
    parser.add_argument("--version", action="version", version=f"gradkiln {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("demo", help="train a small character GPT", description="Train a small character GPT.")
    train.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn (default: Python's help topics)")
    train.add_argument("--steps", type=_positive, default=demo.STEPS, metavar="N", help="default: %(default)s")
    train.set_defaults(run=lambda options: demo.run(options.text, options.steps))

    show = commands.add_parser("dump", help="print a graph after a stage", description="Print a graph after a stage.")
    show.add_argument("target", metavar="FILE.py:NAME", help="a function, a module or a compiled step")
    show.add_argument("--input", action="append", default=[], metavar="TYPE", help="such as 'f32[8,784]'; one for each")
    show.add_argument("--after", choices=dump.STAGES, default="trace", help="default: %(default)s")
    show.set_defaults(
        run=lambda options: sys.stdout.write(dump.text_after(options.target, options.input, options.after))
    )

    summary = "Describe or empty the disk cache of compiled code."
    store = commands.add_parser("cache", help="describe or empty the disk cache", description=summary)
    store.add_argument("action", choices=cache.ACTIONS)
    store.set_defaults(run=lambda options: cache.run(options.action))
    return parser


def _check_target() -> None:
    try:
        host_target()
    except ValueError as error:
        raise CommandError(error) from None


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        _check_target()
        options.run(options)
        sys.stdout.flush()
    except (CommandError, CompileError) as error:
        print(f"gradkiln: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python would otherwise complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
