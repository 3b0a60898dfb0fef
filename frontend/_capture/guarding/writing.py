"""Writes guards as straight-line Python, which keeps each call cheap. For `lambda x: x * config["scale"]`, in part:

    def call(function, args, kwargs):
        try:
            (v1, ) = args                                                    # HasElements
            if not (type(v1) is k3): raise LookupError                       # HasType
            v2 = k7[k8]                                                      # IsReadable
            if not (type(v2) is k9): raise LookupError                       # HasType
            if not (v2[k10] is k11 or k12(v2[k10], k11)): raise LookupError  # HasValue
        except Exception as error:
            return misses[error.__traceback__.tb_lineno]
        ...                                                                  # the replay

Any exception is a miss, and its line tells which guard has failed. `miss.py` says what happens then.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from gradkiln._capture.guarding import guards, sizes, tensor_guards
from gradkiln._capture.guarding.checks import Spans, same_elements
from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.miss import Miss
from gradkiln._capture.guarding.script import Script, tuple_of
from gradkiln._capture.guarding.shortcut.words import native, table
from gradkiln._capture.guarding.sources import Address, Source
from gradkiln._capture.guarding.watching.holders import generator_state, same_data
from gradkiln._capture.guarding.watching.objects import MISSING, is_same, same_value
from gradkiln._capture.recording.history import depends_on, hooks_of
from gradkiln.runtime import claims

# A guard, and what a call returns if that fails.
Check = tuple[Guard, Miss]


def _require(condition: str) -> str:
    return f"if not ({condition}): raise LookupError"


def _length(script: Script, container: str, base: Any) -> str:
    return script.call(base.__len__, container) if base else f"len({container})"


def _lacks_keys(script: Script, mapping: str, guard: guards.LacksKeys) -> str:
    if guard.base:
        return f"{script.call(dict.keys, mapping)}.isdisjoint({script.keys(guard.keys)})"
    if len(guard.keys) == 1:
        search = f"{script.constant(guard.keys[0])} not in {mapping}"
    else:
        search = f"{mapping}.keys().isdisjoint({script.keys(guard.keys)})"
    return f"not {mapping} or {search}" if guard.was_empty else search


def _has_layout(script: Script, signature: str, guard: sizes.HasLayout) -> str:
    """A signature has 0 for the stride of a unit axis. Those of an empty tensor mean nothing."""
    strides = tuple_of(
        f"{script.expression(stride)} if {script.expression(size)} > 1 else 0" for size, stride in guard.axes
    )
    return (
        f"{signature}[1] == {script.expression(guard.shape)} and ({signature}[2] == {strides} or 0 in {signature}[1])"
    )


def _condition(script: Script, guard: Guard) -> str:
    """Return an expression that is true if a guard holds."""
    constant, call, expression = script.constant, script.call, script.expression
    it = expression(guard.source)
    match guard:
        case guards.HasType(cls=cls):
            return f"type({it}) is {constant(cls)}"
        case guards.HasValue(value=value) if value is None or type(value) is bool:
            return f"{it} is {value}"
        case guards.HasValue(value=value):
            known = constant(value)
            return f"{it} is {known} or {call(same_value, it, known)}"
        case tensor_guards.HasRole(role=role):
            return f"{it}.view_base.role is {constant(role)}"
        case guards.LacksKeys():
            return _lacks_keys(script, it, guard)
        case guards.IsObject(obj=obj):
            return f"{it} is {constant(obj)}"
        case guards.IsAlias(other=other, may_be_equal=may_be_equal):
            return call(is_same, it, expression(other)) if may_be_equal else f"{it} is {expression(other)}"
        case guards.IsPresent():
            return f"{it} is not {constant(MISSING)}"
        case guards.IsAbsent():
            return f"{it} is {constant(MISSING)}"
        case guards.IsEmpty(base=base):
            return f"not {_length(script, it, base) if base else it}"
        case guards.IsNotEmpty(base=base):
            return _length(script, it, base) if base else it
        case guards.HasLength(base=base, length=length):
            return f"{_length(script, it, base)} == {constant(length)}"
        case guards.HasStrings(contents=strings):
            return f"tuple({it}) == {script.keys(strings)}"
        case guards.HasContents(contents=contents):
            return call(same_elements, it, constant(contents))
        case tensor_guards.HasNoHooks(leaf=None):
            return f"not {call(hooks_of, it)}"
        case tensor_guards.HasNoHooks(leaf=leaf) if leaf:
            return f"not {expression(leaf)}.leaf.hooks or not {call(hooks_of, it)}"
        case tensor_guards.IsFrozen(address=address, storage=storage, start=start, version=version):
            known = constant(storage)
            return f"{it}.storage is {known} and {expression(address)} == {start} and {known}.version == {version}"
        case guards.HasData(data=data):
            return call(same_data, it, constant(data))
        case guards.IsUndrawn(state=state):
            return f"{call(generator_state, it)} == {constant(state)}"
        case guards.AreDistinct(source=source):
            return f"len(set(map(id, {it}))) == {len(source.elements)}"
        case guards.AreNoneOf(ids=ids):
            return f"{constant(ids)}.isdisjoint(map(id, {it}))"
        case tensor_guards.IsUnrelated(others=others):
            return f"not {call(depends_on, it, expression(others))}"
        case tensor_guards.IsOnlyView(others=impls):
            return f"{it}.view_base not in {tuple_of(f'{expression(impl)}.view_base' for impl in impls)}"
        case tensor_guards.IsSameAddress(other=other):
            return f"{it} == {expression(other)}"
        case tensor_guards.AreApart(read=read, written_sizes=written_sizes, read_sizes=read_sizes):
            return call(Spans().are_apart, it, *map(expression, (written_sizes, read, read_sizes)))
        case sizes.HasFact(relation=relation, other=other):
            return f"{it} {relation} {expression(other)}"
        case sizes.HasLayout():
            return _has_layout(script, it, guard)
        case guards.IsAdmitted(touched=touched):
            return f"{constant(claims.board)}.call is None or {call(touched.admit, it)}"
        case guards.HasAnswer(answer=answer):
            return f"{it} == {constant(answer)}"
    raise TypeError(f"no code checks a {type(guard).__name__}")


class _Template(Script):
    """Writes one guard with a placeholder for each constant, and collects those in a `row`."""

    def __init__(self) -> None:
        super().__init__()
        self.row: list[object] = []

    def constant(self, obj: object) -> str:
        self.row.append(obj)
        return f"{{{len(self.row) - 1}}}"

    def keys(self, keys: tuple[Hashable, ...]) -> str:
        return self.constant(keys)


def _loops(script: Script, bulk: Sequence[Guard]) -> Iterator[str]:
    """Yield one loop for all the guards whose text differs only in its constants."""
    template, tables = _Template(), dict[str, list[list[object]]]()
    for guard in bulk:
        template.row = []
        tables.setdefault(_condition(template, guard), []).append(template.row)
    for condition, rows in tables.items():
        names, varying = [], dict[str, Sequence[object]]()
        for column in zip(*rows, strict=True):
            if all(obj is column[0] for obj in column):
                names.append(script.constant(column[0]))
            else:
                names.append(script.new_variable())
                varying[names[-1]] = column
        statement = _require(condition.format(*names))
        if varying:
            yield f"for {tuple_of(varying)} in {script.constant(list(zip(*varying.values(), strict=True)))}:"
            yield f"    {statement}"
        else:
            yield statement


def _binding(script: Script, signature: str, address: Address) -> str:
    impl, start, storage = map(script.variable, (address.impl, address, address.storage))
    return f"{signature}, {start}, {storage} = {impl}.binding or {impl}.bind()"


def _statements(script: Script, guard: Guard) -> Iterator[str]:
    """Yield the lines that raise unless a guard holds."""
    match guard:
        case guards.IsReadable(source):
            yield f"{script.variable(source)} = {script.reading(source)}"
        case tensor_guards.HasVaryingSignature(source, signature=signature, address=address, found=found):
            impl, name = script.variable(source), script.variable(found)
            yield f"{impl} = {script.reading(source)}"
            yield _binding(script, name, address)
            dtype, shape, first = *signature[:2], 3 if guard.has_history else 4
            is_alike = f"{name}[0] is {script.constant(dtype)} and {name}[{first}:] == {script.keys(signature[first:])}"
            yield _require(f"{is_alike} and len({name}[1]) == {len(shape)}")
        case tensor_guards.HasSignature(source, signature=signature, address=address):
            impl, known = script.variable(source), script.constant(signature)
            yield f"{impl} = {script.reading(source)}"
            yield _binding(script, "signature", address)
            yield _require(f"signature is {known} or signature == {known}")
        case guards.HasElements(source, elements=elements):
            yield f"{tuple_of(map(script.variable, elements))} = {script.expression(source)}"
        case guards.InBulk(guards=bulk):
            yield from _loops(script, bulk)
        case guards.IsUnchanged(anchors, ids=ids, words=words, found=found):
            yield _require(
                f"{tuple_of(f'id({script.expression(a)})' for a in anchors.elements)} == {script.constant(ids)}"
            )
            used = [source for source in found if script.has_variable(source)]
            fetched = script.call(native().fetch, script.constant(table(words, [found[source] for source in used])))
            yield f"{tuple_of(map(script.variable, used))} = {fetched}"
        case _:
            yield _require(_condition(script, guard))


def read_by(guard: Guard) -> Sequence[Source]:
    """Return the sources that a guard leaves in variables."""
    match guard:
        case guards.IsReadable(source):
            return [source]
        case tensor_guards.HasVaryingSignature(source, address=address, found=found):
            return [source, address, address.storage, found]
        case tensor_guards.HasSignature(source, address=address):
            return [source, address, address.storage]
        case guards.HasElements(elements=elements):
            return elements
        case guards.IsUnchanged(found=found):
            return list(found)
    return ()


def _all_statements(script: Script, checked: Sequence[Guard]) -> list[list[str]]:
    """Return the lines of each guard, with few variables: a call pays for the size of its frame.

    As in linear-scan register allocation, the last guard is written first. A source gets a variable at its last use,
    and gives that back at the guard that reads it, unless the body needs it.
    """
    read_once = [source for guard in checked for source in read_by(guard)]
    script.declare(read_once)
    temporary = {source for source in read_once if not script.has_variable(source)}
    statements = []
    for guard in reversed(checked):
        statements.append(list(_statements(script, guard)))
        for source in read_by(guard):
            if source in temporary and script.has_variable(source):
                script.release(source)
    assert not any(map(script.has_variable, temporary)), "a guard uses a source before it is read"
    return statements[::-1]


def checks_of(checked: Sequence[Guard]) -> list[Check]:
    """Return each guard with its own miss."""
    # The loops' tables take the place of the many records within bulk data.
    kept = (dataclasses.replace(guard, guards=()) if type(guard) is guards.InBulk else guard for guard in checked)
    return [(checked[passed], Miss(guard, passed)) for passed, guard in enumerate(kept)]


def checking_function(
    script: Script, checks: Sequence[Check], body: Sequence[str], **names: object
) -> Callable[..., Any]:
    """Return a function of a call's roots that runs `body`, or returns the miss of the first check that fails."""
    lines = ["try:", "    pass"]
    misses: dict[int, Miss] = {}
    for (_, miss), statements in zip(checks, _all_statements(script, [guard for guard, _ in checks]), strict=True):
        for statement in statements:
            lines.append(f"    {statement}")
            misses[1 + len(lines)] = miss
    lines += ["except Exception as error:", "    return misses[error.__traceback__.tb_lineno]"]
    return script.compile([*lines, *body], misses=misses, **names)


def guarded_function(
    script: Script, checked: Sequence[Guard], body: Sequence[str], **names: object
) -> Callable[..., Any]:
    """Return a function of a call's roots that runs `body` if all the guards hold, and otherwise returns a `Miss`.

    `names` are further globals for the guards and the body.
    """
    return checking_function(script, checks_of(checked), body, **names)
