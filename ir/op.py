"""The record that says everything about an op: type rule, meaning, vector-Jacobian product (VJP) and traits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkiln.ir.expr import Expr
from gradkiln.ir.sizes import Dim, is_symbolic, symbols_of
from gradkiln.ir.traits import Kind, Traits
from gradkiln.ir.types import Shape, TensorType


class IRError(RuntimeError):
    """A graph, or its text, breaks a rule of the IR."""


def require(condition: object, problem: str) -> None:
    """Reject a node from within its type rule. A condition on symbolic sizes must be provable."""
    if not condition:
        raise IRError(problem)


def require_fixed(size: Dim | Shape, what: str) -> None:
    """Reject sizes that vary, from within a rule that emits other nodes for each value of them."""
    if is_symbolic(size):
        names = ", ".join(sorted(map(str, symbols_of(size))))
        raise IRError(f"{what} must be fixed, and cannot depend on {names}")


class Backward(NamedTuple):
    """What a VJP is given. Operands and results that it did not ask to save are None."""

    grads: Sequence[Any]
    operands: Sequence[Any]
    results: Sequence[Any]
    types: Sequence[TensorType]
    needed: Sequence[bool]
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class VJP:
    """A vector-Jacobian product, which turns the results' gradients into the operands', and which values it reads.

    `saves` maps the operands that need a gradient to positions among the operands followed by the results.
    With `needs_every_gradient`, results that received no gradient are given an `absent` one instead of None.
    """

    rule: Callable[[Backward], Sequence[Expr | None]]
    saves: Callable[[Sequence[bool]], Collection[int]] = lambda needed: ()
    needs_every_gradient: bool = False


def partials(operands: str, *rules: Callable[..., Expr] | None) -> VJP:
    """Make the VJP of an op of one result from a function for each operand.

    The parameters of a function say what it reads, and so what is saved: an operand by its name in `operands`,
    the result `y`, its gradient `g`, the operand's own `type`, or an attribute.
    """
    positions = {name: position for position, name in enumerate([*operands.split(), "y"])}
    reads = [rule.__code__.co_varnames[: rule.__code__.co_argcount] if rule else () for rule in rules]
    saved = [{positions[name] for name in names if name in positions} for names in reads]

    def apply(step: Backward) -> list[Expr | None]:
        known = dict(zip(positions, (*step.operands, *step.results), strict=True), g=step.grads[0], **step.attrs)
        return [
            rule(*(type if name == "type" else known[name] for name in names)) if rule and needed else None
            for rule, names, type, needed in zip(rules, reads, step.types, step.needed, strict=True)
        ]

    def saves(needed: Sequence[bool]) -> set[int]:
        return {position for need, own in zip(needed, saved, strict=True) if need for position in own}

    return VJP(apply, saves)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Op(Traits):
    """One op. It has the traits of its kind, but for those that are given by name.

    `infer` is the type rule and `evaluate` the meaning in NumPy. A composite op has `decompose`, which writes it in
    other ops. All three take the operands in order and the attributes by name.
    """

    name: str
    kind: Kind
    infer: Callable[..., Any]
    evaluate: Callable[..., Any]
    vjp: VJP | None
    decompose: Callable[..., Any] | None

    def __init__(
        self,
        name: str,
        kind: Kind,
        infer: Callable[..., Any],
        evaluate: Callable[..., Any],
        vjp: VJP | None = None,
        decompose: Callable[..., Any] | None = None,
        **traits: Any,
    ) -> None:
        # `replace` rejects a name that is no trait.
        own = dataclasses.replace(kind.value, **traits) if traits else kind.value
        vars(self).update(vars(own), name=name, kind=kind, infer=infer, evaluate=evaluate, vjp=vjp, decompose=decompose)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def result_types(self, operands: Sequence[TensorType], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
        """Run the type rule."""
        try:
            types = self.infer(*operands, **attrs)
        except (IRError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise IRError(f"{self.name}({', '.join(map(str, operands))}): {error}") from None
        return (types,) if isinstance(types, TensorType) else tuple(types)


def opaque_op(name: str, vjp: VJP | None = None) -> Op:
    """Return an op that exists only in eager history, where nothing but its VJP is asked for."""
    return Op(name, Kind.COMPOSITE, tuple, tuple, vjp)
