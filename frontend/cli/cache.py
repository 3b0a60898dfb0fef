"""`gradkiln cache`: looks at or empties the disk cache of compiled code."""

from __future__ import annotations

from gradkiln.cli.errors import CommandError
from gradkiln.ir.printer import counted
from gradkiln.runtime import cache

ACTIONS = ("info", "clear")


def run(action: str) -> None:
    """Describe the cache, or remove its entries and nothing else."""
    try:
        entries = cache.entries()
        if action == "clear":
            for path, _ in entries:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot use the cache in {cache.directory()}: {error.strerror}") from None
    nbytes = sum(size for _, size in entries)
    contents = f"{counted(len(entries), 'entry', 'entries')}, {nbytes / 2**20:.1f} MiB"
    if action == "clear":
        print(f"{cache.directory()}: removed {contents}")
    else:
        print(f"{cache.directory()}: {contents} of at most {cache.MAX_BYTES >> 20} MiB")
