"""The compiler's one exception, and how it learns its place in the source."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class CompileError(Exception):
    """The source is not C, or not of the subset."""

    has_location = False


@contextlib.contextmanager
def located(location: object) -> Iterator[None]:
    """Begin the message of an error with `location`, unless it has a more exact one."""
    try:
        yield
    except CompileError as error:
        if location and not error.has_location:
            error.args, error.has_location = (f"{location}: {error}",), True
        raise
