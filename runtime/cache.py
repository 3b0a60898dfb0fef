"""Keeps object code on disk between processes. Nothing that goes wrong here can fail or falsify a compilation.

An entry is a file named by the digest of its key. It holds a digest of that name and the code, and then the code. It
appears whole or not at all, so processes need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from gradkiln.runtime.version import VERSION

MAX_BYTES = 256 << 20
# Each first digit has a folder with its share of the limit, so that a write looks at few files.
_FOLDERS = "0123456789abcdef"
_SUFFIX = ".gkcode"
_DIGEST_BYTES = hashlib.sha256().digest_size
# A file takes whole blocks of the disk.
_BLOCK = 4096


def directory() -> Path:
    """Return the cache's folder, which may not exist yet."""
    return Path(os.path.expanduser(os.environ.get("GRADKILN_CACHE_DIR") or platformdirs.user_cache_dir("gradkiln")))


def entries(folders: str = _FOLDERS) -> list[tuple[Path, int]]:
    """Return the cache's files and the room that each takes, the most recently used first."""
    found = []
    for path in (path for folder in folders for path in (directory() / f"code-{folder}").glob(f"*{_SUFFIX}")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime_ns, path, status.st_size + -status.st_size % _BLOCK))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _store(path: Path, code: bytes) -> None:
    # Whoever can write here can run code in this user's processes.
    directory().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    # What a killed writer leaves behind counts as an entry, and ages out like one.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
        file.write(_seal(path, code) + code)
    os.replace(file.name, path)
    room = MAX_BYTES // len(_FOLDERS)
    for entry, size in entries(path.name[0]):
        room -= size
        if room < 0:
            entry.unlink(missing_ok=True)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the code that this release of gradkiln stored under `key`, or build and store it."""
    name = hashlib.sha256(f"{VERSION}\n{key}".encode()).hexdigest()
    path = directory() / f"code-{name[0]}" / (name + _SUFFIX)
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] == _seal(path, code := data[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    code = build()
    with contextlib.suppress(OSError):
        _store(path, code)
    return code
