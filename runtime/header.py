"""Gives Python the structs and functions of a C header, so that it repeats no layout.

Loading an artifact must not wait for a C parser, so this knows only the plain declarations that such a header needs,
and refuses any other.
"""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np

_INTEGERS: dict[str, Any] = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "pthread_t": ctypes.c_uint64,
}
_IGNORED = re.compile(r"/\*.*?\*/|^#(?:include|pragma once)[^\n]*|\b(?:const|_Atomic)\b", re.DOTALL | re.MULTILINE)
_DECLARATION = re.compile(
    r"\s*(?:struct (?P<tag>\w+) \{(?P<members>[^{}]*)\}"
    r"|typedef [^;{}]*|enum \{[^{}]*\}"
    r"|(?P<function>[\w\s*]+)\((?P<parameters>[^;()]*)\));"
)
_DECLARATOR = re.compile(
    r"(?:_Alignas\((?P<alignment>\d+)\))?\s*(?P<type>(?:struct )?\w+)\b(?P<stars>[\s*]+)(?P<name>\w+)"
    r"(?:\[(?P<length>\d*)\])?"
)


def _declarator(text: str) -> re.Match[str]:
    if match := _DECLARATOR.fullmatch(text.strip()):
        return match
    raise ValueError(f"cannot read the declaration {text.strip()!r}")


def _scalar(declarator: re.Match[str]) -> Any:
    """Return the ctypes type of a pointer or an integer."""
    if "*" in declarator["stars"]:
        return ctypes.c_void_p
    if declarator["type"] not in _INTEGERS:
        raise ValueError(f"cannot read the type of {declarator[0]!r}")
    return _INTEGERS[declarator["type"]]


class Header:
    """A header's `structs` as NumPy dtypes, in which a pointer is an integer, and its `functions` as ctypes types."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.structs: dict[str, np.dtype[np.void]] = {}
        self.functions: dict[str, Any] = {}
        self._alignments: dict[str, int] = {}
        rest = _IGNORED.sub(" ", text).strip()
        while rest:
            if not (declaration := _DECLARATION.match(rest)):
                raise ValueError(f"cannot read the declaration at {rest.strip()[:60]!r}")
            if declaration["tag"]:
                self._add_struct(declaration["tag"], declaration["members"].split(";")[:-1])
            elif declaration["function"]:
                self._add_function(declaration["function"], declaration["parameters"].split(","))
            rest = rest[declaration.end() :]

    def _member(self, declarator: re.Match[str]) -> tuple[np.dtype[Any], int]:
        """Return a member's type and alignment. A flexible array has no elements."""
        dtype: np.dtype[Any]
        if (tag := declarator["type"].removeprefix("struct ")) in self.structs and "*" not in declarator["stars"]:
            dtype, alignment = self.structs[tag], self._alignments[tag]
        else:
            dtype = np.dtype(_scalar(declarator))
            alignment = dtype.itemsize
        if declarator["length"] is not None:
            dtype = np.dtype((dtype, (int(declarator["length"] or 0),)))
        return dtype, int(declarator["alignment"] or alignment)

    def _add_struct(self, tag: str, members: list[str]) -> None:
        fields, end, widest = {}, 0, 1
        for declarator in map(_declarator, members):
            dtype, alignment = self._member(declarator)
            offset = end + -end % alignment
            fields[declarator["name"]] = dtype, offset
            end, widest = offset + dtype.itemsize, max(widest, alignment)
        formats, offsets = zip(*fields.values(), strict=True)
        size = end + -end % widest
        self.structs[tag] = np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size})
        self._alignments[tag] = widest

    def _add_function(self, head: str, parameters: list[str]) -> None:
        function = _declarator(head)
        result = None if function[0].split() == ["void", function["name"]] else _scalar(function)
        declarators = [_declarator(each) for each in parameters]
        if any(each["length"] is not None for each in declarators):
            raise ValueError(f"cannot read the array among the parameters of {function['name']}")
        self.functions[function["name"]] = ctypes.CFUNCTYPE(result, *map(_scalar, declarators))


def read_header(name: str) -> Header:
    """Return one of the headers in this folder."""
    return Header(Path(__file__).with_name(name).read_text(encoding="utf-8"))
