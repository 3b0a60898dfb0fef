"""`gradkiln compile`: writes an artifact or a C library."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from gradkiln.aot import _plan
from gradkiln.aot._export import traced
from gradkiln.cli.errors import CommandError
from gradkiln.cli.loading import Defined, architecture, check_apart, example, load_target, users_code
from gradkiln.codegen.c.library import check_options
from gradkiln.runtime.artifact.contents import Contents


def _plan_of(options: Namespace) -> _plan.Plan:
    examples = tuple(map(example, options.input))
    found = load_target(options.target, examples)
    source = found.file if isinstance(found, Defined) else "" if isinstance(found, Contents) else options.target
    check_apart(options.output, *filter(None, [source]), *options.input)
    if isinstance(found, Defined):
        with users_code(found.file):
            return traced(found.obj if isinstance(found.obj, dict) else {"main": (found.obj, examples)}, options.freeze)
    if options.freeze:
        raise CommandError(f"--freeze needs the Python source, and {options.target} is already traced")
    return (
        _plan.plan_of_artifact(found) if isinstance(found, Contents) else _plan.simplified(_plan.plan_of_graph(found))
    )


def _destination(options: Namespace) -> Path:
    if options.output is not None:
        return Path(options.output)
    if options.emit == "c" or not options.target.endswith(".gk"):
        raise CommandError(f"say where to write with -o {'DIR' if options.emit == 'c' else 'model.gk'}")
    return Path(options.target)


def run(options: Namespace) -> None:
    """Compile the target, and list what was written."""
    destination = _destination(options)
    try:
        names = [name.strip() for names in options.targets for name in names.split(",")]
        targets = _plan.chosen_targets([*names, *filter(None, [architecture(options)])] or None)
        if options.emit == "c":
            check_options(options.name, targets)
    except ValueError as error:
        raise CommandError(error) from None
    plan = _plan_of(options)
    if options.emit == "c":
        files = _plan.save_library(plan, targets, destination, options.name)
    else:
        _plan.save_artifact(plan, targets, destination)
        files = [destination]
    for file in files:
        print(f"{file}: {file.stat().st_size:,} bytes")
    if options.emit == "c" and destination / "main.c" not in files:
        print(f"{destination / 'main.c'} was there already, and is left as it is.")
    if options.emit == "c" and files[-1].suffix != ".so":
        print(f"There is no linker for {targets[0]} here, so there is no shared library.")
