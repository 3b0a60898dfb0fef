"""The user's lines, as the tools show them."""

from __future__ import annotations

import linecache

from gradkiln.ir.graph import Location
from gradkiln.ir.printer import printable

_LONGEST_LINE = 200


def source_of(location: Location | None) -> str:
    """Return the text of a line, if its file can be read."""
    text = linecache.getline(location.file, location.line).strip() if location and location.file else ""
    return printable(text[:_LONGEST_LINE])
