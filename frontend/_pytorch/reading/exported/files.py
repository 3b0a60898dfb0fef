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
        error = record.exc_info[1] if record.exc_info else None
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


def load_program(path: str) -> Any:
    """Return the `ExportedProgram` in a file. This imports the modules of the classes that the file names."""
    _check_archive(path)
    missing: set[str] = set()
    while True:
        with _logged_errors() as errors, open(path, "rb") as file:
            try:
                return torch.export.load(file)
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
