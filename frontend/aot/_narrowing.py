"""Holds what a trace has learnt about its sizes against what the user declared.

Each end that a `Dim` gives is a promise that the model holds up to it. What the model needs at the other ends becomes
the ranges of axes, and requirements that each call checks. A broken promise is an error, with the Dims that would do.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gradkiln._core.dims import Dim
from gradkiln.aot._dynamic_shapes import Root
from gradkiln.aot._ports import Linear, as_linear, range_of, spelled
from gradkiln.ir.printer import printable
from gradkiln.ir.requirements import RELATIONS, Requirement
from gradkiln.ir.sizes import Fact, SizeScope, SizeSymbol, is_symbolic, symbols_of
from gradkiln.ir.sizes.arithmetic import substitute
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import Condition, as_size
from gradkiln.runtime.artifact.shapes import spell_range


def _value(polynomial: Polynomial, values: Mapping[str, int]) -> int:
    return polynomial.evaluate({symbol: values[symbol.name] for symbol in polynomial.symbols})


def _holds_within(fact: Fact, ranges: Mapping[str, tuple[int, int]]) -> bool:
    """Whether a fact follows from ranges of its symbols alone, without their bounds in one another."""

    def meaning(symbol: SizeSymbol) -> Polynomial:
        lowest, highest = ranges.get(symbol.name, (symbol.lowest, symbol.highest))
        bare = lowest if lowest == highest else replace(symbol, lowest=lowest, highest=highest, at_least=(), at_most=())
        return Polynomial.of(bare)

    return Condition(substitute(fact.left, meaning), fact.relation, substitute(fact.right, meaning)).decide() is True


@dataclass
class _Family:
    """A symbol that the trace has left free, and the named Dims that are linear in it, by their symbols' names.

    The ends that it `has` are promised. If it `is_revised`, the Dims must be written anew, with these ends.
    """

    lowest: int
    highest: int
    has_min: bool = False
    has_max: bool = False
    members: dict[str, Linear] = field(default_factory=dict)
    is_revised: bool = False

    @property
    def is_open(self) -> bool:
        return not (self.has_min or self.has_max)


class Narrowing:
    """Judges a finished trace. `labels` spell its symbols, and `requirements` are what its ranges do not say.

    Each of the `findings` is a line that breaks a promise.
    """

    def __init__(self, scope: SizeScope, roots: Mapping[str, Root]) -> None:
        self._scope, self._roots = scope, roots
        self.labels = {name: printable(root.name) for name, root in roots.items()}
        for name, definition in scope.derived.items():
            self.labels[name] = spelled(definition, self.labels)
        self._meanings = {symbol.name: scope.current(Polynomial.of(symbol)) for symbol in scope.declared}
        self._families = {symbol.name: _Family(symbol.lowest, symbol.highest) for symbol in scope.symbols}
        self.findings: list[str] = []
        self._advice: dict[str, Dim | int] = {}
        self.requirements: list[Requirement] = []
        self._judge_dims()
        for fact in scope.facts:
            self._judge_fact(fact._replace(left=scope.current(fact.left), right=scope.current(fact.right)))

    # Finding the line.

    def _example(self, name: str, value: int) -> dict[str, int]:
        return {symbol.name: symbol.hint for symbol in self._scope.declared} | {name: value}

    def _example_with(self, free: str, value: int) -> dict[str, int]:
        """Return the declared symbols' values when a free one has another, and those that are tied to it follow."""
        values = {symbol.name: symbol.hint for symbol in self._scope.symbols} | {free: value}
        try:
            return {name: _value(meaning, values) for name, meaning in self._meanings.items()}
        except ZeroDivisionError:
            return self._example(free, value)

    def _first_broken(self, values: dict[str, int]) -> Fact | None:
        for name, definition in self._scope.derived.items():
            values[name] = _value(definition, values)
        facts = self._scope.facts
        return next(
            (f for f in facts if not RELATIONS[f.relation](_value(f.left, values), _value(f.right, values))), None
        )

    def _need(self, fact: Fact) -> str:
        return f"{fact.where or 'the model'} needs {spelled(fact, self.labels)}"

    def _report(self, consequence: str, *counterexamples: dict[str, int]) -> None:
        facts = dict.fromkeys(filter(None, map(self._first_broken, counterexamples)))
        self.findings.append(f"{' and '.join(map(self._need, facts)) or 'the model'}, which {consequence}")

    def _report_nearby(self, name: str, consequence: str) -> None:
        """Blame what keeps a symbol from the values next to the example's."""
        root = self._roots[name]
        nearby = [value for value in (root.value - 1, root.value + 1) if root.lowest <= value <= root.highest]
        self._report(consequence, *(self._example(name, value) for value in nearby))

    # The Dims.

    def _judge_dims(self) -> None:
        others = []
        for name, meaning in self._meanings.items():
            root, size = self._roots[name], as_size(meaning)
            if not is_symbolic(size):
                if isinstance(root.dim, Dim) or root.dim.kind == "DYNAMIC":
                    remark = " (if only that size is treated apart, give a larger example)" if size <= 1 else ""
                    self._report_nearby(name, f"fixes {self.labels[name]} at {size}{remark}")
                    self._advice[root.name] = size
            elif isinstance(root.dim, Dim) and (linear := as_linear(size)):
                self._judge_linear(name, linear)
            elif root.has_min or root.has_max:
                others.append(name)
        for name in others:
            self._judge_dependent(name)

    def _judge_linear(self, name: str, linear: Linear) -> None:
        root, label = self._roots[name], self.labels[name]
        symbol, factor, constant = linear
        family, findings = self._families[symbol.name], len(self.findings)
        if root.has_min or root.has_max:
            lowest, highest = factor * symbol.lowest + constant, factor * symbol.highest + constant
            if not family.is_open:
                self._report_nearby(name, f"ties {label} to {self.labels[next(iter(family.members))]}")
            elif factor > 1:
                form = f"a multiple of {factor}" + (f" plus {constant % factor}" if constant % factor else "")
                self._report_nearby(name, f"makes {label} {form}")
            beyond = [symbol.lowest - 1] if root.has_min and lowest - factor >= root.lowest else []
            beyond += [symbol.highest + 1] if root.has_max and highest + factor <= root.highest else []
            if beyond:
                counterexamples = [self._example_with(symbol.name, value) for value in beyond]
                if not any(map(self._first_broken, counterexamples)):
                    # The bound is that of a Dim to which it is tied, so the tie is to blame.
                    counterexamples = [self._example(name, factor * value + constant) for value in beyond]
                self._report(f"leaves {label} {spell_range(lowest, highest)}", *counterexamples)
        family.members[name] = linear
        family.has_min |= root.has_min
        family.has_max |= root.has_max
        family.is_revised |= len(self.findings) > findings

    def _judge_dependent(self, name: str) -> None:
        """Judge a Dim with bounds that has turned out to be some other function of the symbols."""
        root, label, size = self._roots[name], self.labels[name], as_size(self._meanings[name])
        lowest, highest = range_of(size)
        if not any(self._families[symbol.name].is_open for symbol in symbols_of(size)):
            self._report_nearby(name, f"makes {label} follow from other sizes")
            self._advice[root.name] = Dim(root.name)
        elif (root.has_min and lowest > root.lowest) or (root.has_max and highest < root.highest):
            free = min(symbols_of(size), key=str)
            counterexamples = [self._example_with(free.name, end) for end in (free.lowest, free.highest)]
            self._report(f"leaves {label} {spell_range(lowest, highest)}", *counterexamples)
            ends = {
                "min": lowest if root.has_min else None,
                "max": min(highest, root.highest) if root.has_max else None,
            }
            self._advice[root.name] = Dim(root.name, **ends)

    # What neither ranges nor ties can say.

    def _judge_fact(self, fact: Fact) -> None:
        if _holds_within(fact, {}):
            return
        requirement = Requirement(as_size(fact.left), fact.relation, as_size(fact.right), "")
        if any(known[:3] == requirement[:3] for known in self.requirements):
            return
        # A `{}` would stand for a value.
        self.requirements.append(requirement._replace(message=self._need(fact).replace("{}", "{ }")))
        symbols = [symbol for symbol in self._scope.symbols if symbol.name in fact.names]
        ends = {symbol.name: self._endangered_end(fact, symbol) for symbol in symbols}
        if any(self._families[name].is_open or not getattr(self._families[name], end) for name, end in ends.items()):
            return
        symbol = symbols[-1]
        family = self._families[symbol.name]
        family.is_revised = True
        lowest, highest = self._safe_range(fact, symbol) if len(symbols) == 1 else (0, 0)
        if lowest < highest:
            family.has_min |= lowest > family.lowest
            family.has_max |= highest < family.highest
            family.lowest, family.highest = max(lowest, family.lowest), min(highest, family.highest)
            consequence = f"leaves {self.labels[symbol.name]} {spell_range(lowest, highest)}"
        else:
            setattr(family, ends[symbol.name], False)
            consequence = "holds in only a part of the ranges; with an end left out, each call checks it"
        self.findings.append(f"{self._need(fact)}, which {consequence}")

    def _endangered_end(self, fact: Fact, symbol: SizeSymbol) -> str:
        """Return the end of a symbol's range toward which the fact comes nearer to failing."""
        excess = fact.left - fact.right
        sign = 1 if fact.relation in (">", ">=") or (fact.relation == "!=" and excess.hint > 0) else -1
        values = {other.name: other.hint for other in excess.symbols}
        try:
            low, high = (sign * _value(excess, values | {symbol.name: end}) for end in (symbol.lowest, symbol.highest))
        except ZeroDivisionError:
            return "has_min"
        return "has_min" if low < high else "has_max"

    def _safe_range(self, fact: Fact, symbol: SizeSymbol) -> tuple[int, int]:
        """Return the range around the example in which a fact about one symbol provably holds."""

        def fails(lowest: int, highest: int) -> bool:
            return not _holds_within(fact, {symbol.name: (lowest, highest)})

        below, above = range(symbol.hint - 1, symbol.lowest - 1, -1), range(symbol.hint + 1, symbol.highest + 1)
        lowest = symbol.hint - bisect.bisect_left(below, True, key=lambda end: fails(end, symbol.hint))
        return lowest, symbol.hint + bisect.bisect_left(above, True, key=lambda end: fails(lowest, end))

    # The advice.

    def _revised(self, family: _Family) -> dict[str, Dim | int]:
        """Return the members of a family in terms of one Dim, which is the first of them that can be."""
        name, (_, factor, shift) = min(family.members.items(), key=lambda member: member[1].factor)
        name, shift = (self._roots[name].name, shift) if factor == 1 else (f"{self._roots[name].name}_by_{factor}", 0)
        while factor > 1 and any(root.name == name for root in self._roots.values()):
            name += "_"
        lowest, highest = family.lowest + shift, family.highest + shift
        base = Dim(name, min=lowest if family.has_min else None, max=highest if family.has_max else None)
        return {
            self._roots[key].name: each.factor * (base - shift) + each.constant for key, each in family.members.items()
        }

    def advice(self) -> dict[str, Dim | int]:
        """Return what would answer the `findings`, by the names of the roots that it replaces."""
        advice = dict(self._advice)
        for family in self._families.values():
            advice |= self._revised(family) if family.is_revised else {}
        return advice
