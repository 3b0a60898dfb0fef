"""Describes any object in a few words, without running its `__repr__` or any other code of the user's."""

from __future__ import annotations

import itertools
import reprlib
import types
from typing import Any

from gradkiln._capture.guarding.watching.holders import base_of, member
from gradkiln._capture.guarding.watching.objects import MISSING, is_a, is_value, module_of
from gradkiln._core.modes import Autocast
from gradkiln._core.tensors import TensorBase

_TRUSTED_PACKAGES = ("builtins", "numpy", "ml_dtypes", "gradkiln")
# Python refuses to print an integer of a few thousand digits.
_LONGEST_INT_BITS = 2000


def class_name(cls: type) -> str:
    """Return the name of a class, past any property of its metaclass."""
    return str(vars(type)["__name__"].__get__(cls))


def _is_printable(obj: Any, depth: int = 0) -> bool:
    """Whether `obj` is a constant, and all that `reprlib` shows of it is printed by code that is trusted."""
    if type(obj) is tuple:
        shown = itertools.islice(obj, reprlib.aRepr.maxtuple if depth < reprlib.aRepr.maxlevel else 0)
        return all(_is_printable(element, depth + 1) for element in shown)
    if type(obj) is frozenset:
        return all(_is_printable(element, depth + 1) for element in obj)
    if type(obj) is int:
        return obj.bit_length() <= _LONGEST_INT_BITS
    return is_value(obj) and module_of(type(obj)).partition(".")[0] in _TRUSTED_PACKAGES


def show(obj: Any) -> str:
    """Return a short text for a constant, and for any other object say what kind it is."""
    if obj is MISSING:
        return "missing"
    if type(obj) is Autocast or _is_printable(obj):
        return reprlib.repr(obj)
    if is_a(obj, type):
        return f"the class {class_name(obj)}"
    if type(obj) is types.FunctionType:
        return f"the function {obj.__qualname__}"
    if type(obj) is types.CodeType:
        return f"the code of {obj.co_qualname} from line {obj.co_firstlineno}"
    name = class_name(type(obj))
    kind = f"an {name}" if name.lower().startswith(tuple("aeiou")) else f"a {name}"
    if is_a(obj, TensorBase) and (impl := member(obj, "_impl")) is not MISSING:
        return f"{kind} {impl.type}"
    base = base_of(obj)
    return f"{kind} of length {base.__len__(obj)}" if base else kind


def show_change(subject: str, old: object, new: object) -> str:
    """Say what something was and what it is."""
    before, after = show(old), show(new)
    return f"{subject} was {before} and is now {'another' if after == before else after}"
