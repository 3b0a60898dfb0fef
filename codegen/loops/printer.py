"""The loop IR as text, for people to read."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.loops.kernel import (
    Access,
    Apply,
    Attention,
    Constant,
    Gemm,
    HostCollective,
    Instruction,
    Iota,
    Kernel,
    Load,
    Matrix,
    Reduction,
)
from gradkiln.codegen.loops.lowering import Launch


def _sum(strides: Sequence[int], *extra: tuple[str, int]) -> str:
    terms = [*((f"i{axis}", stride) for axis, stride in enumerate(strides)), *extra]
    return " + ".join(name if stride == 1 else f"{stride}*{name}" for name, stride in terms if stride) or "0"


def _access(access: Access, *extra: tuple[str, int]) -> str:
    if lookup := access.lookup:
        extra = (*extra, (f"clamp(v{lookup.index}, {lookup.size})", lookup.stride))
    return f"p{access.param}[{_sum(access.strides, *extra)}]"


def _matrix(matrix: Matrix) -> str:
    return _access(matrix.access, *zip((f"(:{size})" for size in matrix.shape), matrix.strides, strict=True))


def _instruction(value: Instruction) -> str:
    if isinstance(value, Constant):
        return value.literal
    if isinstance(value, Iota):
        return f"{_sum(value.strides)} + {value.offset}"
    if isinstance(value, Load):
        return _access(value.access)
    if isinstance(value, Apply):
        return f"{value.op}({', '.join(f'v{arg}' for arg in value.args)})"
    if isinstance(value, Reduction):
        return f"{value.op} of v{value.arg} over the serial axes"
    if isinstance(value, Gemm):
        terms = [f"k{axis}" for axis in range(len(value.depth))]
        left, right = (
            _access(access, *zip(terms, steps, strict=True))
            for access, steps in zip((value.left, value.right), value.steps, strict=True)
        )
        ranges = ", ".join(f"{term} < {size}" for term, size in zip(terms, value.depth, strict=True))
        return f"sum of {left} * {right} for {ranges}"
    if isinstance(value, HostCollective):
        return f"{value.text} with the other ranks, on the host"
    if isinstance(value, Attention):
        operands, results = (", ".join(map(_matrix, matrices)) for matrices in (value.operands, value.results))
        return f"{value.op}({operands}, scale={value.scale}, causal={value.causal}) into {results}"
    return f"{'descending' if value.descending else 'ascending'} order of {_access(value.keys)}"


def _kernel(name: str, kernel: Kernel) -> list[str]:
    params = ", ".join(f"p{index}: {dtype.short}*" for index, dtype in enumerate(kernel.params))
    axes = [
        f"{'serial ' * serial}i{axis} < {size}" for axis, (size, serial) in enumerate(zip(*kernel.domain, strict=True))
    ]
    lines = [f"{name}({params}) for {', '.join(axes) or 'one point'}:"]
    lines += [f"  v{index}: {value.dtype.short} = {_instruction(value)}" for index, value in enumerate(kernel.values)]
    lines += [
        f"  {_access(store.access)} {'+=' if store.accumulate else '='} v{store.value}" for store in kernel.stores
    ]
    if kernel.check:
        lines.append(f"  check v{kernel.check.ok}, else report v{kernel.check.value}")
    return [*lines, ""]


def format_launches(launches: Sequence[Launch]) -> str:
    """Return each distinct kernel once, and then which of them each kernel of the graph runs."""
    names = {kernel: f"k{index}" for index, kernel in enumerate(dict.fromkeys(launch.kernel for launch in launches))}
    lines = [line for kernel, name in names.items() for line in _kernel(name, kernel)]
    lines += [f"kernel {index} runs {names[launch.kernel]}" for index, launch in enumerate(launches)]
    return "\n".join([*lines, ""])
