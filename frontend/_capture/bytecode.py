"""Which names a piece of code can reach."""

from __future__ import annotations

import dis
import functools
import re
from dataclasses import dataclass, field
from types import CodeType

from gradkiln.ir.graph import Location

_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_BY_ANY_NAME = frozenset({"vars", "__dict__", "attrgetter", "__getattribute__", "__getattr__", "__setattr__"})
# An attribute within a field of `str.format`.
_FORMAT_FIELD = re.compile(r"\.([^\W\d]\w*)")
_CALLS = ("PRECALL", "CALL")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")


@dataclass
class Names:
    """What one code object names. `methods` are attributes that it only calls."""

    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    # Whether it computes the names of attributes, so that it may reach any.
    reflects: bool = False
    # The first line that has each name, also as `.name` for an attribute and as ` name` for a variable.
    lines: dict[str, Location] = field(default_factory=dict)


def _literal_name(following: list[dis.Instruction]) -> str | None:
    """Return the name in a call such as `getattr(a.b, "name", c)`, from the instructions after `getattr`."""
    ops = [instruction.opname for instruction in following] + [""] * 4
    position = 1
    while ops[position] == "LOAD_ATTR":
        position += 1
    if ops[0] not in (*_VARIABLES, "LOAD_GLOBAL") or ops[position] != "LOAD_CONST":
        return None
    plain_default = ops[position + 1] in (*_VARIABLES, "LOAD_CONST") and ops[position + 2] in _CALLS
    return str(following[position].argval) if ops[position + 1] in _CALLS or plain_default else None


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType, file: str) -> Names:
    names, instructions = Names(), list(dis.get_instructions(code))
    names.methods.add(code.co_name)
    for position, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        if op == "MATCH_CLASS":
            names.reflects = True
        if op == "LOAD_CONST" and isinstance(name, str):
            names.attributes.update(_FORMAT_FIELD.findall(" ".join(re.findall(r"{\S*}", name))))
        if not isinstance(name, str) or op == "LOAD_CONST":
            continue
        line = instruction.positions.lineno if instruction.positions else None
        if op != "MAKE_CELL":
            for key in (name, f"{'.' if op.endswith(('_ATTR', '_METHOD')) else ' '}{name}"):
                names.lines.setdefault(key, Location(file, line or code.co_firstlineno))
        if op == "LOAD_METHOD" or (op == "LOAD_ATTR" and "NULL|self" in instruction.argrepr):
            names.methods.add(name)
        elif op.endswith("_ATTR") or op == "IMPORT_FROM":
            names.attributes.add(name)
        elif op.endswith(("_GLOBAL", "_NAME")):
            (names.imports if op == "IMPORT_NAME" else names.globals).add(name)
        if op == "STORE_ATTR":
            names.stored.add(name)
        literal = _literal_name(instructions[position + 1 : position + 16]) if name in _BY_NAME else None
        if literal is not None:
            names.attributes.add(literal)
        elif name in _BY_NAME or name in _BY_ANY_NAME:
            names.reflects = True
    return names


def names_in(code: CodeType) -> Names:
    """Return what `code` names, apart from the code nested in it."""
    # Code objects from different files can be equal.
    return _names(code, code.co_filename)
