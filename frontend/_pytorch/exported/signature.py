"""The arguments that a model was exported for, and the check of a call against them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkiln._core.pytorch import kind_of
from gradkiln._pytorch.exported.trees import Tree, flatten
from gradkiln._pytorch.formulas import symbols_in, value_of
from gradkiln._pytorch.graph import Formula, Number, Symbol, Value
from gradkiln._tensor import Tensor


class Input(NamedTuple):
    """A leaf of the arguments. `declared` is a `Value`, a number that varies, or the constant that export has fixed."""

    path: str
    declared: Any

    def sizes(self) -> Iterator[tuple[str, Number]]:
        """Yield each size of a tensor, or the number that varies, with its name."""
        if isinstance(self.declared, Value):
            yield from ((f"{self.path}.shape[{axis}]", size) for axis, size in enumerate(self.declared.shape))
        elif isinstance(self.declared, Symbol | Formula):
            yield self.path, self.declared


class Root(NamedTuple):
    """A symbol, with its range. The size called `source` is `factor * symbol + constant`.

    `reason` says why `lowest` is higher than the model was exported for, if it is.
    """

    symbol: Symbol
    source: str
    factor: int
    constant: int
    lowest: int
    highest: int | None
    reason: str = ""

    def solve(self, size: Any) -> Any:
        """Return the symbol's value in a call."""
        value = size - self.constant
        if self.factor != 1:
            if value % self.factor:
                form = f"{self.constant % self.factor} more than a" if self.constant % self.factor else "a"
                raise ValueError(f"{self.source} must be {form} multiple of {self.factor}, but is {size}")
            value //= self.factor
        if value < self.lowest and self.reason:
            raise ValueError(
                f"{self.source} must be at least {self.factor * self.lowest + self.constant}, but is {size}: "
                f"{self.reason}. For this size, import the model again without letting it vary"
            )
        if value < self.lowest or (self.highest is not None and value > self.highest):
            side, end = ("least", self.lowest) if value < self.lowest else ("most", self.highest or 0)
            limit = f"at {side} {self.factor * end + self.constant}"
            raise ValueError(f"the model was exported for {self.source} of {limit}, but it is {size}")
        return value


class Condition(NamedTuple):
    """What export has assumed of the sizes beyond their ranges, as when the model's Python decided on one."""

    holds: Number
    text: str


def _is_same(given: Any, constant: Any) -> bool:
    # A text tells 0.0 from -0.0, and makes NaN equal to itself.
    same_kind = isinstance(given, type(constant)) and isinstance(given, bool) == isinstance(constant, bool)
    return same_kind and bool(repr(float(given)) == repr(constant) if type(constant) is float else given == constant)


def _check_kind(leaf: Input, given: Any) -> None:
    """Check all but the sizes of a leaf."""
    path, declared = leaf
    if isinstance(declared, Value):
        if not isinstance(given, Tensor):
            raise TypeError(f"expected {path} to be a Tensor, but got {kind_of(given)}")
        if given.dtype is not declared.dtype:
            raise TypeError(f"expected {path} to be {declared.dtype.name}, as at export, but got {given.dtype.name}")
        if given.ndim != declared.ndim:
            raise ValueError(f"expected {path} to have {declared.ndim} dimensions, but got shape {list(given.shape)}")
    elif isinstance(declared, Symbol | Formula):
        if not isinstance(given, int) or isinstance(given, bool):
            raise TypeError(f"expected {path} to be an int, but got {kind_of(given)}")
    elif not _is_same(given, declared):
        shown = "a tensor" if isinstance(given, Tensor) else reprlib.repr(given)
        raise ValueError(f"{path} was fixed at export as {declared!r}, but is {shown}")


@dataclass(frozen=True, eq=False)
class Signature:
    """`arguments` are by name, and the leaves of their trees are places among `inputs`.

    `positional` names those that can also be given by position. `defaults` are the constants that `forward` has for
    arguments that are left out, as far as they are known.
    """

    arguments: Mapping[str, Tree]
    positional: tuple[str, ...]
    defaults: Mapping[str, Any]
    inputs: tuple[Input, ...]
    roots: tuple[Root, ...]
    conditions: tuple[Condition, ...]

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positional, args, strict=False))
        problems = [f"{name!r} was given twice" for name in kwargs if name in given]
        if len(args) > len(self.positional):
            problems.append(f"{len(args)} were given by position, and only {len(self.positional)} can be")
        given |= kwargs
        for name in [name for name in given if name not in self.arguments]:
            if name not in self.defaults or not _is_same(given[name], self.defaults[name]):
                problems.append(f"{name!r} is none of them")
        for name, tree in self.arguments.items():
            is_left_out = name not in given and name in self.defaults
            if is_left_out and isinstance(tree, int) and _is_same(self.defaults[name], self.inputs[tree].declared):
                given[name] = self.defaults[name]
        problems += [f"{name!r} is missing" for name in self.arguments if name not in given]
        if problems:
            names = ", ".join(self.arguments)
            raise TypeError(f"the model was exported with the arguments ({names}), but {' and '.join(problems)}")
        return given

    def sizes_of(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """Return the sizes of a call's leaves by name. Its tensors may be any library's."""
        return {
            name: given.shape[axis] if isinstance(leaf.declared, Value) else given
            for leaf, given in zip(self.inputs, leaves, strict=True)
            for axis, (name, _) in enumerate(leaf.sizes())
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Check a call, and return its leaves."""
        given = self._by_name(args, kwargs)
        leaves = [leaf for name, tree in self.arguments.items() for leaf in flatten(tree, given[name], name)]
        for leaf, value in zip(self.inputs, leaves, strict=True):
            _check_kind(leaf, value)
        self._check_sizes(self.sizes_of(leaves))
        return leaves

    def _check_sizes(self, sizes: Mapping[str, Any]) -> None:
        symbols = {root.symbol: root.solve(sizes[root.source]) for root in self.roots}
        for name, declared in (pair for leaf in self.inputs for pair in leaf.sizes()):
            if (size := sizes[name]) != (expected := value_of(declared, symbols)):
                if isinstance(declared, int):
                    advice = "name it in dynamic_shapes to let it vary"
                    raise ValueError(f"{name} was fixed at export as {declared}, but is {size}; {advice}")
                others = " and ".join(root.source for root in self.roots if root.symbol in symbols_in(declared))
                raise ValueError(f"{name} must be {expected} to go with {others}, but is {size}")
        for condition in self.conditions:
            if not value_of(condition.holds, symbols):
                used = [root.source for root in self.roots if root.symbol in symbols_in(condition.holds)]
                values = " and ".join(f"{name} is {sizes[name]}" for name in used)
                raise ValueError(f"the model was exported for sizes with {condition.text}, but {values}")
