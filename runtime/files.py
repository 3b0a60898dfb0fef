"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from pathlib import Path


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Let `write` fill a file beside `path`, and give it that name only once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise RuntimeError(f"cannot save to {path}: it is not a regular file")
    path = path.resolve()
    if not path.parent.is_dir():
        raise RuntimeError(f"cannot save to {path}: the directory {path.parent} does not exist")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        # Some writers make files that only their owner can read, so learn what the umask allows first.
        draft.touch(exist_ok=False)
        mode = (path if path.exists() else draft).stat().st_mode
        write(draft)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
