"""Writing a file so that it appears whole or not at all, and removing the drafts of writers that were killed.

A draft is named `.gradkiln-HOST-RANDOM`. Its writer first makes an empty file of that name and `.lock`, and holds a
`flock` on it until both are gone. The kernel frees the lock of a process that dies. `codegen/c/draft.c` keeps the same
rules.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

DRAFT_PREFIX, LOCK_SUFFIX = ".gradkiln-", ".lock"
# The host is a hash in hexadecimal. The random part is a UUID from Python, and what `mkostemps` chooses from C.
_LOCK_NAME = re.compile(re.escape(DRAFT_PREFIX) + "[0-9a-f]{16}-([0-9a-f]{32}|[0-9A-Za-z]{6})" + re.escape(LOCK_SUFFIX))
# A network file system may hide one host's locks from another, so only age shows that such a writer is dead.
_OTHER_HOSTS_SECONDS = 24 * 60 * 60
# A folder with more entries is searched once in a process, or filling it would take quadratic time.
_MANY_ENTRIES = 1000
_crowded: set[Path] = set()


def _own_prefix() -> str:
    import xxhash

    return f"{DRAFT_PREFIX}{xxhash.xxh64_hexdigest(os.fsencode(os.uname().nodename))}-"


def _remove(lock: Path) -> None:
    """Remove a draft, and only then the lock by which it is found."""
    draft = lock.with_suffix("")
    if draft.is_dir():
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)


def _remove_if_abandoned(lock: Path) -> None:
    status = lock.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size:
        return
    if lock.name.startswith(_own_prefix()) or time.time() - status.st_mtime > _OTHER_HOSTS_SECONDS:
        with lock.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)


def _remove_abandoned(folder: Path) -> None:
    if folder in _crowded:
        return
    names = os.listdir(folder)
    if len(names) > _MANY_ENTRIES:
        _crowded.add(folder)
    for name in names:
        if _LOCK_NAME.fullmatch(name):
            # Its writer is alive, has just finished, or is another user.
            with contextlib.suppress(OSError):
                _remove_if_abandoned(folder / name)


def _make_private_folder(folder: Path) -> None:
    folder.mkdir(stat.S_IRWXU)
    # A umask that is meant for files may keep even the owner out.
    mode = folder.stat().st_mode
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        folder.chmod(mode | stat.S_IRWXU)


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a new, private folder in `parent`. It is removed afterwards, or by a later call if this process dies."""
    # A folder may allow writing but not listing.
    with contextlib.suppress(OSError):
        _remove_abandoned(parent)
    while True:
        folder = parent / f"{_own_prefix()}{uuid.uuid4().hex}"
        lock = folder.with_name(folder.name + LOCK_SUFFIX)
        with lock.open("xb") as file:
            try:
                # Where the file system has no locks, nobody can take this one either.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Until it was locked, another writer could take it for abandoned.
                if lock.exists():
                    _make_private_folder(folder)
                    yield folder
                    return
            finally:
                with contextlib.suppress(OSError):
                    _remove(lock)


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Let `write` fill a file beside `path`, and give it that name only once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise RuntimeError(f"cannot save to {path}: it is not a regular file")
    real = path.resolve()
    if not real.parent.is_dir():
        raise RuntimeError(f"cannot save to {real}: the directory {real.parent} does not exist")
    try:
        # A whole folder, because safetensors and linkers put drafts of their own beside the file that they are given.
        with draft_folder(real.parent) as folder:
            # Some writers make files that only their owner can read, so learn what the umask allows first.
            draft = folder / real.name
            draft.touch()
            mode = (real if real.exists() else draft).stat().st_mode
            write(draft)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(real)
    except OSError as error:
        if error.errno and (error.filename is None or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
