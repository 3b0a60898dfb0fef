"""Removes comments, includes files, chooses among conditional lines, and expands macros without parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gradkiln.codegen.cc.errors import CompileError, located

# The file that every `#include <...>` reads.
SYSTEM_HEADER = "libc.h"

# Literals are matched too, so that nothing within one is taken for a comment or a name.
_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_LITERAL_OR_COMMENT = re.compile(rf"{_LITERAL}|(?P<comment>//[^\n]*|/\*.*?\*/)", re.DOTALL)
_LITERAL_OR_WORD = re.compile(rf"{_LITERAL}|\w+")


def _blank_comment(match: re.Match[str]) -> str:
    return " " + "\n" * match[0].count("\n") if match["comment"] else match[0]


class _Preprocessor:
    def __init__(self, sources: Mapping[str, str], macros: Mapping[str, str]) -> None:
        self.lines: list[str] = []
        self._sources = sources
        self._macros = dict(macros)
        self._read_once: set[str] = set()

    def _expanded(self, text: str, expanding: frozenset[str] = frozenset()) -> str:
        def expand(match: re.Match[str]) -> str:
            word = match[0]
            if word not in self._macros or word in expanding:
                return word
            # The spaces keep `-X` from becoming `--1`.
            return f" {self._expanded(self._macros[word], expanding | {word})} "

        return _LITERAL_OR_WORD.sub(expand, text)

    def _follow_condition(self, words: list[str], conditions: list[bool]) -> bool:
        """Update the stack of open conditions, and return whether the directive was a conditional one."""
        match words:
            case ["ifdef", name]:
                conditions.append(name in self._macros)
            case ["ifndef", name]:
                conditions.append(name not in self._macros)
            case ["else"] if conditions:
                conditions[-1] = not conditions[-1]
            case ["endif"] if conditions:
                conditions.pop()
            case [first, *_] if first.startswith(("if", "el", "endif")):
                raise CompileError(f"#{' '.join(words)} is not supported here")
            case _:
                return False
        return True

    def _obey(self, directive: str, file: str) -> None:
        if re.fullmatch(r"include\s*<.+>", directive):
            self.read(SYSTEM_HEADER)
        elif included := re.fullmatch(r'include\s*"(.+)"', directive):
            self.read(included[1])
        elif defined := re.fullmatch(r"define\s+(\w+)(\s.*|)", directive):
            self._macros[defined[1]] = defined[2].strip()
        elif directive.split() == ["pragma", "once"]:
            self._read_once.add(file)
        else:
            raise CompileError(f"#{directive} is not supported")

    def read(self, file: str) -> None:
        if file in self._read_once:
            return
        if file not in self._sources:
            raise CompileError(f"there is no file {file}")
        if "\\\n" in self._sources[file]:
            raise CompileError(f"{file} continues a line with a backslash, which is not supported")
        conditions: list[bool] = []
        self.lines.append(f'#line 1 "{file}"')
        text = _LITERAL_OR_COMMENT.sub(_blank_comment, self._sources[file])
        for number, line in enumerate(text.split("\n"), 1):
            if not line.lstrip().startswith("#"):
                self.lines.append(self._expanded(line) if all(conditions) else "")
                continue
            directive = line.strip()[1:].lstrip()
            with located(f"{file}:{number}"):
                if not self._follow_condition(directive.split(), conditions) and all(conditions):
                    self._obey(directive, file)
            self.lines.append(f'#line {number + 1} "{file}"')
        if conditions:
            raise CompileError(f"{file} lacks an #endif")


def preprocess(file: str, sources: Mapping[str, str], macros: Mapping[str, str]) -> str:
    """Return one of `sources` as the parser takes it, with `#line` markers for its messages."""
    preprocessor = _Preprocessor(sources, macros)
    preprocessor.read(file)
    return "\n".join([*preprocessor.lines, ""])
