"""How users say which sizes of an export vary, in the terms of `torch.export`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from gradkiln._core.modes import CompileError


def _checked_ends(subject: str, lowest: Any, highest: Any) -> tuple[int | None, int | None]:
    lowest, highest = (None if end is None else operator.index(end) for end in (lowest, highest))
    if (lowest or 0) < 0 or (highest is not None and highest < (lowest or 0)):
        raise ValueError(f"{subject} needs 0 <= min <= max, but got min={lowest} and max={highest}")
    return lowest, highest


def _spell_ends(lowest: int | None, highest: int | None) -> list[str]:
    return [f"{key}={end}" for key, end in (("min", lowest), ("max", highest)) if end is not None]


@dataclass(frozen=True)
class DimHint:
    """`Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`. Calling one gives it limits, within which the model may narrow it."""

    kind: Literal["AUTO", "DYNAMIC", "STATIC"]
    min: int | None = None
    max: int | None = None

    def __call__(self, min: int | None = None, max: int | None = None) -> DimHint:
        return DimHint(self.kind, *_checked_ends(repr(self), min, max))

    def __repr__(self) -> str:
        ends = ", ".join(_spell_ends(self.min, self.max))
        return f"Dim.{self.kind}({ends})" if ends else f"Dim.{self.kind}"


class Dim:
    """A size that varies from `min` to `max`, both included. Axes whose Dims have one name are always equal.

    The model must hold up to each end that is given. An end that is left out is None, and the model decides it.
    `2 * d + 1` is a Dim too: `factor * root + constant`. `Dim.AUTO` leaves it all to the model, and `Dim.DYNAMIC` does
    too, but must not end up fixed.
    """

    AUTO: ClassVar[DimHint] = DimHint("AUTO")
    DYNAMIC: ClassVar[DimHint] = DimHint("DYNAMIC")
    STATIC: ClassVar[DimHint] = DimHint("STATIC")

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"the name of a Dim must be some text, but got {name!r}")
        self.name = self.__name__ = name
        self.min, self.max = _checked_ends(f"Dim({name!r})", min, max)
        self.root, self.factor, self.constant = self, 1, 0

    def _derived(self, factor: int, constant: int) -> Dim:
        root = self.root
        if (factor, constant) == (1, 0):
            return root
        derived = copy.copy(root)
        derived.factor, derived.constant = factor, constant
        derived.name = derived.__name__ = derived._spelled(root.name)
        derived.min, derived.max = (None if end is None else factor * end + constant for end in (root.min, root.max))
        return derived

    def _spelled(self, root: str) -> str:
        product = root if self.factor == 1 else f"{self.factor}*{root}"
        return f"{product} {'+' if self.constant > 0 else '-'} {abs(self.constant)}" if self.constant else product

    def _unsupported(self, operation: str) -> NotImplementedError:
        return NotImplementedError(
            f"cannot compute {operation}: a Dim can only be multiplied by a positive int, and have an int added. "
            "Give that axis Dim.AUTO, and export finds the relation in the model"
        )

    def __add__(self, other: int) -> Dim:
        if type(other) is not int:
            raise self._unsupported(f"{self!r} + {other!r}")
        return self._derived(self.factor, self.constant + other)

    def __sub__(self, other: int) -> Dim:
        if type(other) is not int:
            raise self._unsupported(f"{self!r} - {other!r}")
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        raise self._unsupported(f"{other!r} - {self!r}")

    def __mul__(self, other: int) -> Dim:
        if type(other) is not int or other <= 0:
            raise self._unsupported(f"{self!r} * {other!r}")
        return self._derived(self.factor * other, self.constant * other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        root = self.root
        return self._spelled(f"Dim({', '.join([repr(root.name), *_spell_ends(root.min, root.max)])})")


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """Return a `Dim` for each name, all with one range."""
    return tuple(Dim(name, min=min, max=max) for name in names)


class ConstraintViolationError(CompileError):
    """A model does not hold for all the sizes that it was to be exported for.

    `findings` say which lines narrow them, and to what. `advice` has what to write instead of each `Dim`, by its name.
    """

    findings: Sequence[str] = ()
    advice: Mapping[str, Dim | int] = {}
