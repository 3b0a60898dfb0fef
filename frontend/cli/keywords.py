"""Inputs that are given by name, as in `attention_mask=mask.npy` or `use_cache=False`."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from gradkiln.cli.errors import CommandError

_T = TypeVar("_T")


def split_keyword(spec: str) -> tuple[str | None, str]:
    """Return an input's name, if it has one, and the rest. The name of a file that exists is left whole."""
    match = re.fullmatch(r"\s*([^\W\d]\w*)\s*=\s*(.*)", spec, re.DOTALL)
    return (match[1], match[2]) if match and not Path(spec).is_file() else (None, spec)


def is_constant(text: str) -> bool:
    """Whether a text is how Python spells a number, a string, a bool or None."""
    try:
        return type(ast.literal_eval(text)) in (type(None), bool, int, float, str)
    except (ValueError, TypeError, SyntaxError):
        return False


def by_place(given: Sequence[tuple[str | None, _T]], names: Sequence[str]) -> dict[int, _T]:
    """Match inputs with the `names` of those that a model has. The ones without a name come first, as in Python."""
    placed = dict(enumerate(item for name, item in given if name is None))
    if len(placed) > len(names):
        raise CommandError(f"{len(placed)} inputs are given, but the model has only ({', '.join(names)})")
    for name, item in given:
        if name is not None:
            if name not in names:
                raise CommandError(f"the model has no input {name!r}, only ({', '.join(names)})")
            if names.index(name) in placed:
                raise CommandError(f"the input {name!r} is given twice")
            placed[names.index(name)] = item
    return dict(sorted(placed.items()))
