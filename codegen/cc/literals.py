"""The values of integer, character and string literals."""

from __future__ import annotations

import re

from gradkiln.codegen.cc.builder import Value, integer
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cc.types import CHAR, Integer

_INTEGER = re.compile(r"(?:0x(?P<hex>[0-9a-f]+)|(?P<octal>0[0-7]*)|(?P<decimal>[1-9][0-9]*))(?P<suffix>[ul]*)")
_ESCAPE = re.compile(rb"\\(?:x(?P<hex>[0-9a-fA-F]+)|(?P<octal>[0-7]{1,3})|(?P<letter>.))")
_ESCAPED_LETTERS = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))


def _escaped_byte(match: re.Match[bytes]) -> bytes:
    if match["letter"]:
        byte = _ESCAPED_LETTERS.get(ord(match["letter"]))
    else:
        byte = int(match["hex"], 16) if match["hex"] else int(match["octal"], 8)
    if byte is None or byte > 255:
        raise CompileError(f"the escape {match[0].decode()} is not supported")
    return bytes([byte])


def string_literal(text: str) -> bytes:
    """Return the bytes of adjacent string literals, without the final zero."""
    if not text.startswith('"'):
        raise CompileError(f"the literal {text} is not supported")
    pieces = re.findall(rb'"((?:\\.|[^"\\])*)"', text.encode())
    return b"".join(_ESCAPE.sub(_escaped_byte, piece) for piece in pieces)


def number_literal(text: str) -> Value:
    """Return a character as an `int`, or an integer in the first type that its form allows and that holds it."""
    if text.startswith("'") and len(data := _ESCAPE.sub(_escaped_byte, text[1:-1].encode())) == 1:
        return integer(CHAR.wrap(data[0]))
    if match := _INTEGER.fullmatch(text.lower()):
        if match["decimal"]:
            number, signs = int(match["decimal"]), [True]
        else:
            number, signs = int(match["hex"], 16) if match["hex"] else int(match["octal"], 8), [True, False]
        for bits in [64] if "l" in match["suffix"] else [32, 64]:
            for is_signed in [False] if "u" in match["suffix"] else signs:
                if (type := Integer(bits, is_signed)).wrap(number) == number:
                    return integer(number, type)
    raise CompileError(f"the literal {text} is not supported")
