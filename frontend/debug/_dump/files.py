"""`GRADKILN_DUMP`: a folder of every stage for each program that is compiled."""

from __future__ import annotations

import contextlib
import itertools
import re
from pathlib import Path

from gradkiln.debug._dump.page import format_page
from gradkiln.debug._dump.stages import Stages
from gradkiln.ir.graph import Graph
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.storage import CUDA

_SUFFIXES = {"loops": "txt", "llvm": "ll", "asm": "s", "ptx": "ptx"}


def _new_folder(root: Path, name: str) -> Path:
    """Take the next number, also when other processes dump here."""
    root.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^A-Za-z0-9_.]", "", name.rpartition("<locals>.")[2])[:64]
    for number in itertools.count(sum(1 for _ in root.glob("[0-9][0-9][0-9]*-*"))):
        folder = root / f"{number:03}-{stem}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def dump_all(root: str, name: str, graphs: dict[str, Graph], device: str) -> None:
    """Write each stage as soon as it is made, so that a pass that fails leaves those before it."""
    stages = Stages(name, graphs, has_source=True, arch=driver().arch if device == CUDA else None)
    try:
        folder = _new_folder(Path(root).expanduser(), name)
        for number, stage in enumerate(stages.names):
            file = folder / f"{number:02}-{stage}.{_SUFFIXES.get(stage, 'ir')}"
            file.write_text(stages.text(stage), encoding="utf-8")
        (folder / "view.html").write_text(format_page(stages, "backward"), encoding="utf-8")
    except OSError as error:
        raise RuntimeError(f"cannot write to GRADKILN_DUMP, which is {root!r}: {error.strerror}") from None
