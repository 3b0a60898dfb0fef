"""Decodes a code object into the instructions that look at objects, alike for every version of Python.

A static analysis gives the depth of the stack before each, and so the slots in which its operands lie.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType
from typing import Any, NamedTuple

# The instructions that only move references, or whose effect shows in the frames that they start.
_BLIND = (
    "BEFORE_", "BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_SLICE", "BUILD_STRING", "BUILD_TEMPLATE", "BUILD_TUPLE",
    "CLEANUP_THROW", "COPY", "DELETE_FAST", "END_", "EXTENDED_ARG", "GET_AITER", "GET_ANEXT", "JUMP_BACKWARD",
    "JUMP_FORWARD", "KW_NAMES", "LIST_APPEND", "LIST_TO_TUPLE", "LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS",
    "LOAD_CLOSURE", "LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_FAST", "LOAD_LOCALS", "LOAD_SMALL_INT", "LOAD_SPECIAL",
    "MAKE_CELL", "MATCH_MAPPING", "MATCH_SEQUENCE", "NOP", "NOT_TAKEN", "POP_EXCEPT", "POP_ITER", "POP_TOP", "PRECALL",
    "PREP_RERAISE_STAR", "PUSH_", "RAISE_VARARGS", "RERAISE", "RESUME", "RETURN_", "SET_FUNCTION_ATTRIBUTE",
    "SETUP_ANNOTATIONS", "STORE_FAST", "SWAP", "WITH_EXCEPT_START", "YIELD_VALUE", "ASYNC_GEN_WRAP",
)  # fmt: skip
# For each action, the instructions that have it and how many operands they take from the stack.
_ACTIONS = {
    "load_global": {"LOAD_GLOBAL": 0},
    "store_global": {"STORE_GLOBAL": 1, "DELETE_GLOBAL": 0},
    "load_name": {"LOAD_NAME": 0, "LOAD_FROM_DICT_OR_GLOBALS": 1},
    "store_name": {"STORE_NAME": 1, "DELETE_NAME": 0},
    "load_cell": {"LOAD_DEREF": 0, "LOAD_CLASSDEREF": 0, "LOAD_FROM_DICT_OR_DEREF": 0},
    "store_cell": {"STORE_DEREF": 1, "DELETE_DEREF": 0},
    "load_attribute": {"LOAD_ATTR": 1, "LOAD_METHOD": 1, "IMPORT_FROM": 1},
    "load_super_attribute": {"LOAD_SUPER_ATTR": 2},
    "store_attribute": {"STORE_ATTR": 2, "DELETE_ATTR": 1},
    "load_item": {"BINARY_SUBSCR": 2, "BINARY_SLICE": 3},
    "store_item": {"STORE_SUBSCR": 3, "STORE_SLICE": 4},
    "delete_item": {"DELETE_SUBSCR": 2},
    "contains": {"CONTAINS_OP": 2},
    "binary": {"BINARY_OP": 2},
    "identical": {"IS_OP": 2},
    "truth": {"UNARY_NOT": 1, "TO_BOOL": 1},
    "length": {"GET_LEN": 1},
    "iterate": {"GET_ITER": 1, "GET_YIELD_FROM_ITER": 1, "UNPACK_SEQUENCE": 1, "UNPACK_EX": 1, "LIST_EXTEND": 1},
    "advance": {"FOR_ITER": 1, "SEND": 2},
    "merge": {"DICT_MERGE": 1, "DICT_UPDATE": 1, "MATCH_KEYS": 2},
    "make_entries": {"MAP_ADD": 2},
    "compare": {"COMPARE_OP": 2},
    "inspect": {
        "UNARY_NEGATIVE": 1, "UNARY_POSITIVE": 1, "UNARY_INVERT": 1, "SET_ADD": 1, "SET_UPDATE": 1,
        "CHECK_EXC_MATCH": 1, "CHECK_EG_MATCH": 1, "GET_AWAITABLE": 1, "CALL_INTRINSIC_1": 1, "CALL_INTRINSIC_2": 2,
    },
    "match_class": {"MATCH_CLASS": 3},
    "make_function": {"MAKE_FUNCTION": 0},
    "import_module": {"IMPORT_NAME": 0},
}  # fmt: skip
_ACTION_OF = {name: (action, count) for action, names in _ACTIONS.items() for name, count in names.items()}
_BLIND_INTRINSICS = ("LIST_TO_TUPLE", "STOPITERATION_ERROR", "ASYNC_GEN_WRAP", "PREP_RERAISE_STAR")
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
# These leave alone what is on top of the stack.
_PUSHING = (
    "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "PUSH_NULL", "KW_NAMES",
    "PRECALL", "NOP", "EXTENDED_ARG",
)  # fmt: skip
_NEVER_FALL_THROUGH = (
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
)  # fmt: skip
_LEAVE_THE_FRAME = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_RAISE_AGAIN = ("RERAISE", "RAISE_VARARGS", "CLEANUP_THROW", "END_ASYNC_FOR")
# How many instructions are searched for what takes a formatted text.
_LOOKAHEAD = 200
# Stands for leaving the frame, among the offsets of instructions.
END = -1
# The name in the special methods of each binary operator.
OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip


class Instruction(NamedTuple):
    """One instruction. `action` names its method in `instructions.py`.

    Its operands are the slots from `start` to `end`, which is the top of the stack. `argument` is a name, an operator,
    the slot of a cell, the names of keyword arguments, or the first slot of the call that alone gets a formatted text.
    """

    action: str
    start: int
    end: int
    argument: Any
    # The top of the stack afterwards, or 0 if that depends on a jump, and what the next instruction is.
    result: int
    following: str
    # Where the next such instruction can be met. Anything else shows that events have been lost.
    next: frozenset[int]


def _jumps(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasjrel and instruction.opname != "END_ASYNC_FOR"


def _stack_effect(instruction: dis.Instruction, *, jump: bool) -> int:
    name, count = instruction.opname, instruction.arg or 0
    if name == "RETURN_GENERATOR":
        return 1
    if sys.version_info < (3, 12) and name in ("PRECALL", "CALL"):
        # The compiler counts the arguments as gone after PRECALL, but they stay until CALL.
        return 0 if name == "PRECALL" else -count - 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _handlers(code: CodeType) -> Any:
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]


def stack_depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Return the depth of the stack before each instruction that can be reached, by its offset."""
    positions = {instruction.offset: position for position, instruction in enumerate(instructions)}
    waiting = [(0, 0), *((entry.target, entry.depth + entry.lasti + 1) for entry in _handlers(code))]
    depths: dict[int, int] = {}
    while waiting:
        offset, depth = waiting.pop()
        if offset in depths:
            continue
        depths[offset] = depth
        instruction = instructions[positions[offset]]
        if _jumps(instruction):
            waiting.append((instruction.argval, depth + _stack_effect(instruction, jump=True)))
        if instruction.opname not in _NEVER_FALL_THROUGH:
            waiting.append((instructions[positions[offset] + 1].offset, depth + _stack_effect(instruction, jump=False)))
    return depths


def _action(instruction: dis.Instruction, depth: int, keywords: tuple[str, ...]) -> tuple[str, int, Any] | None:
    """Return what an instruction does, to how many operands and with what argument, unless it looks at none."""
    name, count = instruction.opname, instruction.arg or 0
    if name.startswith(_BLIND) or name.endswith("_NONE"):
        return None
    if name.startswith("CALL_INTRINSIC") and instruction.argrepr.endswith(_BLIND_INTRINSICS):
        return None
    if name == "CALL":
        return "call", count + 2, keywords
    if name == "CALL_KW":
        return "call", count + 3, None
    if name == "CALL_FUNCTION_EX":
        return "call_unpacking", 1 - _stack_effect(instruction, jump=False), None
    if name == "BINARY_OP":
        return ("load_item", 2, None) if instruction.argrepr == "[]" else ("binary", 2, instruction.argrepr)
    if name.startswith(("POP_JUMP_", "JUMP_IF_")):
        return "truth", 1, None
    if name == "BUILD_MAP":
        return "make_entries", 2 * count, None
    if name in _FORMATTING:
        return "format", 1 - _stack_effect(instruction, jump=False), None
    if name in ("BUILD_SET", "BUILD_INTERPOLATION"):
        return "inspect", 1 - _stack_effect(instruction, jump=False), None
    if name in _ACTION_OF:
        action, operands = _ACTION_OF[name]
        return action, operands, instruction.arg if action.endswith("_cell") else instruction.argval
    # An instruction of a newer Python is taken for code that is not watched.
    return "unknown", depth, None


def _taker_of_text(code: CodeType, rest: list[dis.Instruction], depths: dict[int, int]) -> int | None:
    """Return the depth at which a call starts, if the text that the first instruction formats goes only to that.

    A call with a `file` does not count, since that may be read again.
    """
    text = depths[rest[0].offset] + _stack_effect(rest[0], jump=False) - 1
    for previous, instruction in itertools.pairwise(rest):
        name, depth = instruction.opname, depths.get(instruction.offset)
        if depth is None or _jumps(instruction) or name in ("COPY", "SWAP", *_NEVER_FALL_THROUGH):
            return None
        after = depth + _stack_effect(instruction, jump=False)
        names = code.co_consts[instruction.arg or 0] if name == "KW_NAMES" else name == "CALL_KW" and previous.argval
        if names and "file" in names:
            return None
        if after <= text + 1 and name in ("CALL", "CALL_KW"):
            return after - 1
        if after <= text + 1 and name in ("BUILD_STRING", *_FORMATTING):
            text = after - 1
        elif (after <= text + 1 or depth == text + 1) and not name.startswith(_PUSHING):
            return None
    return None


def _next_seen(start: int, successors: dict[int, list[int]], met: dict[int, int]) -> frozenset[int]:
    """Return where the next instruction that looks at objects can be met, from one at `start` on, or else `END`."""
    waiting, found = [start], set[int]()
    visited = {start}
    for offset in waiting:
        if offset in met:
            found.add(met[offset])
            continue
        found.update([END] if offset == END else [])
        waiting += [other for other in successors.get(offset, ()) if other not in visited]
        visited.update(successors.get(offset, ()))
    return frozenset(found)


def _successors(instruction: dis.Instruction, following: int, handlers: Any) -> list[int]:
    """Return where control can go from an instruction with no event of an exception."""
    name, offsets = instruction.opname, [instruction.argval] if _jumps(instruction) else []
    if name in _RAISE_AGAIN:
        offsets += [END, *(entry.target for entry in handlers if entry.start <= instruction.offset < entry.end)]
    if name in _LEAVE_THE_FRAME:
        offsets.append(END)
    return offsets if name in _NEVER_FALL_THROUGH else [*offsets, following]


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> tuple[dict[int, Instruction], frozenset[int]]:
    """Return the instructions that look at objects, by the offset at which they are met, and which can come first."""
    instructions = list(dis.get_instructions(code))
    depths = stack_depths(code, instructions)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    actions, met, keywords, prefix = {}, {}, (), None
    for instruction in instructions:
        name, offset = instruction.opname, instruction.offset
        if name == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        if offset in depths and (action := _action(instruction, depths[offset], keywords)):
            # Python 3.11 reports an instruction at its prefix.
            actions[offset], met[offset] = action, offset if prefix is None or sys.version_info >= (3, 12) else prefix
        keywords = () if name == "CALL" else keywords
        prefix = None if name != "EXTENDED_ARG" else offset if prefix is None else prefix
    pairs = list(zip(instructions, [*instructions[1:], instructions[-1]], strict=True))
    handlers, by_offset = _handlers(code), {instruction.offset: instruction for instruction in instructions}
    successors = {first.offset: _successors(first, second.offset, handlers) for first, second in pairs}
    found, places = {}, {instruction.offset: place for place, instruction in enumerate(instructions)}
    for instruction, following in (pair for pair in pairs if pair[0].offset in actions):
        offset = instruction.offset
        (name, operands, argument), top = actions[offset], variables + depths[offset]
        if name == "format":
            start = _taker_of_text(code, instructions[places[offset] : places[offset] + _LOOKAHEAD], depths)
            argument = None if start is None else variables + start
        result = 0 if _jumps(instruction) else top + _stack_effect(instruction, jump=False)
        later = frozenset[int]().union(*(_next_seen(start, successors, met) for start in successors[offset]))
        taker = by_offset[following.argval] if following.opname == "JUMP_FORWARD" else following
        found[met[offset]] = Instruction(name, top - operands, top, argument, result, taker.opname, later)
    return found, _next_seen(0, successors, met)
