"""The C interface's choice among the targets of one architecture."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.c.routine import Library, Routine

# push rbx; mov eax, edi; xor ecx, ecx; cpuid; shl rbx, 32; lea rax, [rbx + rcx]; pop rbx; ret
_CPUID = bytes.fromhex("53 89f8 31c9 0fa2 48c1e320 488d040b 5b c3")
# xor ecx, ecx; xgetbv; ret
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")
_OSXSAVE, _EBX = 27, 32
# For each level, the bits that each leaf of CPUID must set in ECX and EBX, and the registers that the system must save.
_LEVELS: dict[str, tuple[dict[int, list[int]], int]] = {
    "x86-64-v2": ({1: [0, 9, 13, 19, 20, 23]}, 0),
    "x86-64-v3": ({1: [12, 22, _OSXSAVE, 28, 29], 7: [_EBX + bit for bit in (3, 5, 8)], 0x80000001: [5]}, 0x06),
    "x86-64-v4": ({7: [_EBX + bit for bit in (16, 17, 28, 30, 31)]}, 0xE6),
}


def write_choice(library: Library, name: str, targets: Sequence[str]) -> None:
    """Write a routine that returns the number of the widest of `targets` that the processor runs, or -1."""
    r = Routine(library, name, "l")
    if targets[0] not in _LEVELS:
        r.finish(0)
        return
    library.machine_code("own.cpuid", "li", _CPUID)
    library.machine_code("own.xgetbv", "l", _XGETBV)
    best = -1
    for level, (leaves, saved) in _LEVELS.items():
        for leaf, bits in leaves.items():
            r.leave_if(~(~r.call("own.cpuid", leaf) & sum(1 << bit for bit in bits)).eq(0), best)
        if saved:
            r.leave_if(~(~r.call("own.xgetbv") & saved).eq(0), best)
        best = targets.index(level) if level in targets else best
    r.finish(best)
