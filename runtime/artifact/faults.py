"""Tells which of an artifact's code an earlier release may have compiled wrongly.

On AVX-512, release 0.1.0 stored a last vector of one lane at its width before a truncation, over the elements after it.
"""

from __future__ import annotations

import re

from gradkiln.ir.op import IRError
from gradkiln.runtime.artifact.contents import Contents

_PRODUCER, _TARGET = "gradkiln 0.1.0", "x86-64-v4"
# The types whose registers can come from a truncation. A bool is widened from one bit.
_TRUNCATED = "u8", "i8", "i16", "i32", "f16", "bf16"
_MENTION = re.compile(rf": (?:{'|'.join(_TRUNCATED)})\[".encode())


def _may_store_truncated(text: bytes) -> bool:
    # Most graphs have none of these types, and so load without the parser.
    if not _MENTION.search(text):
        return False
    from gradkiln.ir.parser import parse_graph

    try:
        graph = parse_graph(text.decode())
    except (IRError, UnicodeError):
        return True
    # Which values are stored, and in what loops, was decided by passes that may have changed since.
    computed = [value for node in graph.nodes if not node.op.is_free for value in node.outputs]
    return any(value.type.dtype.short in _TRUNCATED and value.type.numel > 1 for value in (*computed, *graph.results()))


def may_be_miscompiled(contents: Contents, target: str) -> bool:
    """Whether the code for one of an artifact's targets may write over other elements."""
    is_affected = (contents.manifest.producer, target) == (_PRODUCER, _TARGET)
    return is_affected and any(map(_may_store_truncated, contents.graphs))
