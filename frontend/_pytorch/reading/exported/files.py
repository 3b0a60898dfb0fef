"""Opens `.pt2` files."""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

_UNREGISTERED = re.compile(r"Deserializing (\S+) in pytree is not registered")


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """PyTorch only logs why a file could not be read, and then tries an older format. Collect those errors."""
    errors: list[BaseException] = []

    def collect(record: logging.LogRecord) -> bool:
        # PyTorch 2.9 has the error among the message's arguments.
        parts = record.exc_info or record.args or ()
        error = next((part for part in parts if isinstance(part, BaseException)), None)
        errors.extend([error] if error else [])
        return error is None

    logger = logging.getLogger("torch.export")
    logger.addFilter(collect)
    try:
        yield errors
    finally:
        logger.removeFilter(collect)


def _check_archive(path: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            # What is left of a file may end with one of the archives within it.
            if all(member.header_offset for member in archive.infolist()):
                raise zipfile.BadZipFile
            names, damaged = archive.namelist(), archive.testzip()
    except zipfile.BadZipFile:
        raise RuntimeError(f"{path} is not a .pt2 file, or has been cut short") from None
    if damaged:
        raise RuntimeError(f"{path} is damaged: its member {damaged} does not match its checksum")
    if any(name.endswith("/data.pkl") for name in names):
        raise RuntimeError(
            f"{path} was written by torch.save or torch.jit.save, not by torch.export.save. "
            "If it holds weights, read it with gradkiln.load"
        )


def _with_frozen_parameters(program: Any) -> Any:
    """PyTorch 2.9 has every parameter that it loads require grad. The graph still says which did."""
    paths = program.graph_signature.inputs_to_parameters
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in paths and not node.meta["val"].requires_grad:
            program.state_dict[paths[node.name]].requires_grad_(False)
    return program


def load_program(path: str) -> Any:
    """Return the `ExportedProgram` in a file. This imports the modules of the classes that the file names."""
    _check_archive(path)
    missing: set[str] = set()
    while True:
        with _logged_errors() as errors, open(path, "rb") as file:
            try:
                return _with_frozen_parameters(torch.export.load(file))
            except Exception as error:
                cause = errors[0] if errors else error
        found = _UNREGISTERED.search(str(cause))
        if found is None:
            raise RuntimeError(
                f"PyTorch {torch.__version__} cannot read {path} as an exported program: {cause}"
            ) from cause
        if (name := found[1]) in missing:
            raise RuntimeError(f"{path} takes or returns a {name}; first import the module that registers that class")
        missing.add(name)
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(name.rpartition(".")[0])
