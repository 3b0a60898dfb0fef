"""The table from ATen's overloads to the front-end.

A translation takes every argument of the op's schema: by position those before its `*`, and the rest by name. Tensors,
dtypes and memory formats are gradkiln's, and a size may be a symbolic scalar. It is not given `layout`, `device` or
`pin_memory`. It returns a tensor, or a flat sequence with None where PyTorch has no tensor.

An op that is not in the table is reduced to those that are by PyTorch's own decompositions, and one that writes in
place needs no entry if its functional twin has one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


class Operator(NamedTuple):
    """A translation. `accepts` is given a node's arguments, with a `Value` for each tensor, and may turn it down."""

    translate: Callable[..., Any]
    accepts: Callable[..., bool] | None


OPERATORS: dict[str, Operator] = {}


def translates(overloads: str, *, accepts: Callable[..., bool] | None = None) -> Callable[[_F], _F]:
    """Enter a function for some overloads, such as `"add.Tensor add.Scalar relu"`. The default one has no suffix."""

    def enter(translate: _F) -> _F:
        for overload in overloads.split():
            assert overload not in OPERATORS, f"{overload} has two translations"
            OPERATORS[overload] = Operator(translate, accepts)
        return translate

    return enter
