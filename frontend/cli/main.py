"""Parses the command line and reports errors."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gradkiln import __version__
from gradkiln._ops.encodings import SCHEMES
from gradkiln.cli import artifacts, cache, demo
from gradkiln.cli.errors import CommandError
from gradkiln.cli.ranges import SizeRange, parse_range
from gradkiln.ir.sizes import SizeError
from gradkiln.runtime.targets import CPU_TARGETS, requested_target

_SOURCES = (
    "file.py:name or package.module:name (a function, a compiled step, a module of gradkiln's or PyTorch's, or a "
    "function that returns one), model.onnx, or model.pt2 (which can run code when it is read, so it must be trusted)"
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, but got {text!r}")
    return int(text)


def _duration(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a number of seconds, but got {text!r}")
    return float(text)


def _size_range(text: str) -> SizeRange:
    try:
        return parse_range(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _add_dims(parser: argparse.ArgumentParser) -> None:
    summary = "the size or the range of a named dimension, such as batch_size=1 or sequence_length=1..512"
    parser.add_argument(
        "--dim", dest="dims", type=_size_range, action="append", default=[], metavar="NAME=SIZES", help=summary
    )


def _command(commands: Any, name: str, summary: str, run: Callable[[Any], object]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=run)
    return parser


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cpu")


def _add_input(parser: argparse.ArgumentParser) -> None:
    summary = "such as 'f32[8,784]', 'f32[n=1..64,784]', x.npy, 'mask=i64[1,n]' or use_cache=False; one an argument"
    parser.add_argument("--input", action="append", default=[], help=summary)


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=f"IR text, an artifact, {_SOURCES}")
    _add_input(parser)
    _add_dims(parser)
    _add_device(parser)
    parser.add_argument("--arch", metavar="SM", help="the CUDA architecture; default: sm_80")


def _add_call(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="MODEL", help=f"an artifact or, to be compiled first, {_SOURCES}")
    parser.add_argument(
        "inputs", nargs="*", metavar="X.npy", help="one for each input tensor, in order or as NAME=X.npy"
    )
    _add_input(parser)
    _add_dims(parser)
    parser.add_argument("--entry", metavar="NAME", help="the entry point, if there are several")
    parser.add_argument("--threads", type=_positive, metavar="N", help="default: one a core")
    _add_device(parser)


# These two are imported when they run, so that the other commands load no compiler.
def _compile(options: argparse.Namespace) -> None:
    from gradkiln.cli.compile import run

    run(options)


def _dump(options: argparse.Namespace) -> None:
    from gradkiln.cli.dump import run

    run(options)


def _add_dump(commands: Any) -> None:
    parser = _command(commands, "dump", "show a graph after a stage", _dump)
    _add_target(parser)
    stages = (
        "trace (the default), backward, zero-init, recognise, simplify, fuse, alias, memory, loops, llvm, asm or ptx"
    )
    parser.add_argument("--after", metavar="STAGE", help=stages)
    parser.add_argument("--backward", action="store_true", help="add the backward graph to a forward function")
    parser.add_argument("--diff", action="store_true", help="show what the stage changed")
    parser.add_argument(
        "--format", metavar="FORMAT", help="text, json, dot or html; default: by the suffix of -o, or text"
    )
    parser.add_argument("--entry", metavar="NAME", help="the entry point, if there are several")
    parser.add_argument("-o", "--output", metavar="FILE", help="write here instead of printing")


def _add_artifact_commands(commands: Any) -> None:
    parser = _command(commands, "compile", "write an artifact or a library", _compile)
    _add_target(parser)
    parser.add_argument("-o", "--output", metavar="PATH", help="the artifact, or the library's folder")
    summary = "make the state that is never written constant; default: only for models from ONNX and PyTorch"
    parser.add_argument("--freeze", action=argparse.BooleanOptionalAction, help=summary)
    parser.add_argument("--quantize", choices=SCHEMES, help="store a module's weights so, and freeze it by default")
    parser.add_argument("--activations", choices=("int8",), help="with --quantize: round what the weights multiply too")
    summary = "with --quantize: a weight or a submodule to leave alone"
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help=summary)
    targets = f"any of {', '.join(CPU_TARGETS)}; default: all of this architecture"
    parser.add_argument("--target", dest="targets", nargs="+", action="extend", default=[], metavar="CPU", help=targets)
    parser.add_argument("--emit", choices=("artifact", "c"), default="artifact", help="default: %(default)s")
    parser.add_argument("--name", default="model", help="of the C library and its functions; default: %(default)s")

    parser = _command(commands, "run", "call an artifact once", artifacts.run)
    _add_call(parser)
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="write the results here instead of printing them")
    parser.add_argument("--save", metavar="MODEL.gk", help="write the artifact with its new state here")

    parser = _command(commands, "bench", "time an artifact", artifacts.bench)
    _add_call(parser)
    parser.add_argument("--seconds", type=_duration, default=2, metavar="N", help="default: %(default)s")

    parser = _command(commands, "inspect", "describe an artifact, and run nothing in it", artifacts.inspect)
    parser.add_argument("artifact", metavar="MODEL.gk")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradkiln", description="A graph compiler with a PyTorch-style front-end.")
    parser.add_argument("--version", action="version", version=f"gradkiln {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("demo", help="train a small character GPT", description="Train a small character GPT.")
    train.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn (default: Python's help topics)")
    train.add_argument("--steps", type=_positive, default=demo.STEPS, metavar="N", help="default: %(default)s")
    _add_device(train)
    train.set_defaults(run=lambda options: demo.run(options.text, options.steps, options.device or "cpu"))

    _add_dump(commands)
    _add_artifact_commands(commands)

    summary = "Describe or empty the disk cache of compiled code."
    store = commands.add_parser("cache", help="describe or empty the disk cache", description=summary)
    store.add_argument("action", choices=cache.ACTIONS)
    store.set_defaults(run=lambda options: cache.run(options.action))
    return parser


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # Files may follow options, which argparse allows only to parsers without commands.
    if hasattr(options, "inputs") and not any(word.startswith("-") for word in rest):
        options.inputs += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options


def _check_target() -> None:
    try:
        requested_target()
    except ValueError as error:
        raise CommandError(error) from None


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on standard error: a file's name need not be valid in the terminal's encoding, or in any.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _options(arguments)
    try:
        _check_target()
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would otherwise complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CommandError, SizeError, RuntimeError, OSError, MemoryError) as error:
        problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print("gradkiln:", *problem.splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
