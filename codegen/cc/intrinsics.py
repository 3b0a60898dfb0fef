"""The functions that are instructions rather than calls: those of `<stdatomic.h>`, and the processors' own."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.cc.builder import Builder, Place, Value
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cc.operators import convert
from gradkiln.codegen.cc.types import BOOL, VOID, Atomic, Integer, Pointer

# Functions of `libc.h` that LLVM has under another name.
LLVM_NAMES = {"_mm_pause": "llvm.x86.sse2.pause", "_xgetbv": "llvm.x86.xgetbv", "__isb": "llvm.aarch64.isb"}
# Those that it lacks, as machine code. Inline assembly would need an assembler, which llvmlite has only for the host.
MACHINE_CODE = {
    "__cpuidex": bytes.fromhex(
        "53 89f0 89d1 0fa2"  # push rbx; mov eax, esi; mov ecx, edx; cpuid
        "8907 895f04 894f08 89570c"  # mov [rdi], eax; mov [rdi + 4], ebx; mov [rdi + 8], ecx; mov [rdi + 12], edx
        "5b c3"  # pop rbx; ret
    )
}

# LLVM's name for each `memory_order` of `libc.h`.
_ORDERINGS = {0: "monotonic", 2: "acquire", 3: "release", 4: "acq_rel"}
_READ_MODIFY_WRITE = {"exchange": "xchg", "fetch_add": "add", "fetch_sub": "sub"}
# How many operands follow the atomic's address, and how many orders follow those in the `_explicit` form.
_ARGUMENTS = {
    "load": (0, 1),
    "store": (1, 1),
    "compare_exchange_strong": (2, 2),
    **dict.fromkeys(_READ_MODIFY_WRITE, (1, 1)),
}
ATOMIC_FUNCTIONS = frozenset(f"atomic_{name}{form}" for name in _ARGUMENTS for form in ("", "_explicit"))


def _ordering(order: Value) -> str:
    if order.number is None or order.number not in _ORDERINGS:
        raise CompileError("a memory order must be one of the constants")
    return _ORDERINGS[order.number]


def _compare_exchange(builder: Builder, pointer: Value, type: Integer, operands: Sequence[Value], tail: str) -> Value:
    expected = Place(type, convert(builder, operands[0], Pointer(type)).operand)
    desired = convert(builder, operands[1], type)
    pair = builder.assign(f"cmpxchg {pointer}, {builder.load(expected)}, {desired} {tail}")
    found, is_swapped = (builder.assign(f"extractvalue {{ {type.llvm}, i1 }} {pair}, {index}") for index in (0, 1))
    failed, end = builder.label(), builder.label()
    builder.branch(is_swapped, end, failed)
    builder.enter(failed)
    builder.store(expected, Value(type, found))
    builder.enter(end)
    return Value(BOOL, builder.assign(f"zext i1 {is_swapped} to {BOOL.llvm}"))


def call_atomic(builder: Builder, function: str, arguments: Sequence[Value]) -> Value:
    """Lower a call of one of `ATOMIC_FUNCTIONS`."""
    name, is_explicit = function.removeprefix("atomic_").removesuffix("_explicit"), function.endswith("_explicit")
    operand_count, order_count = _ARGUMENTS[name]
    if len(arguments) != 1 + operand_count + (order_count if is_explicit else 0):
        raise CompileError(f"{function} does not take {len(arguments)} arguments")
    pointer, operands, orders = arguments[0], arguments[1 : 1 + operand_count], arguments[1 + operand_count :]
    if not isinstance(pointer.type, Pointer) or not isinstance(pointer.type.target, Atomic):
        raise CompileError(f"{function} takes a pointer to an atomic, but got {pointer.type}")
    type = pointer.type.target.integer
    orderings = [_ordering(order) for order in orders] if is_explicit else ["seq_cst"] * order_count
    tail = f"{' '.join(orderings)}, align {type.alignment}"
    if name == "load":
        return Value(type, builder.assign(f"load atomic {type.llvm}, {pointer} {tail}"))
    if name == "compare_exchange_strong":
        return _compare_exchange(builder, pointer, type, operands, tail)
    operand = convert(builder, operands[0], type)
    if name == "store":
        builder.emit(f"store atomic {operand}, {pointer} {tail}")
        return Value(VOID, "")
    return Value(type, builder.assign(f"atomicrmw {_READ_MODIFY_WRITE[name]} {pointer}, {operand} {tail}"))
