"""The loop IR as text, for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
    Table,
    moves,
)
from gradkiln.codegen.loops.lowering import Launch
from gradkiln.ir.sizes import Dim


def _term(index: str, stride: Dim) -> str:
    if stride == 1:
        return index
    is_product = isinstance(stride, int) or str(stride).replace("*", "").isalnum()
    return f"{stride}*{index}" if is_product else f"({stride})*{index}"


def _sum(strides: Sequence[int], *extra: tuple[str, int]) -> str:
    terms = [*((f"i{axis}", stride) for axis, stride in enumerate(strides)), *extra]
    return " + ".join(_term(name, stride) for name, stride in terms if moves(stride)) or "0"


def _access(access: Access, *extra: tuple[str, int]) -> str:
    if indirect := access.indirect:
        extra = (*extra, (f"clamp(v{indirect.index}, {indirect.size})", indirect.stride))
    return f"p{access.param}[{_sum(access.strides, *extra)}]"


def _matrix(matrix: Matrix) -> str:
    return _access(matrix.access, *zip((f"(:{size})" for size in matrix.shape), matrix.strides, strict=True))


def _gemm(gemm: Gemm) -> str:
    ks = [f"k{axis}" for axis in range(len(gemm.k_sizes))]
    a = _access(gemm.a, *zip(ks, gemm.a_k_strides, strict=True))
    b = _access(gemm.b, *zip(ks, gemm.b_k_strides, strict=True))
    ranges = ", ".join(f"{k} < {size}" for k, size in zip(ks, gemm.k_sizes, strict=True))
    if decoding := gemm.decoding:

        def entry(table: Table | None, text: str) -> str:
            return text.format(_access(table.access, *zip(ks, table.k_strides, strict=False))) if table else ""

        zero = f" - {decoding.zero}" if decoding.zero else ""
        zero += entry(decoding.zeros, " - {}")
        b = f"({decoding.bits}-bit numbers at {b}{zero}){entry(decoding.scales, ' * {}')}"
        a = f"(numbers at {a}){''.join(entry(scales, ' * {}') for scales in decoding.a_tables[:1])}"
    return f"sum of {a} * {b} for {ranges}"


def _attention(attention: Attention) -> str:
    operands = ", ".join(map(_matrix, attention.operands))
    results = ", ".join(map(_matrix, attention.results))
    return f"{attention.op}({operands}, scale={attention.scale}, causal={attention.causal}) into {results}"


def _instruction(value: Instruction) -> str:
    if isinstance(value, Constant):
        return value.literal
    if isinstance(value, Iota):
        return f"{_sum(value.strides)} + {value.offset}" if any(map(moves, value.strides)) else str(value.offset)
    if isinstance(value, Load):
        return _access(value.access)
    if isinstance(value, Apply):
        return f"{value.op}({', '.join(f'v{arg}' for arg in value.args)})"
    if isinstance(value, Reduction):
        return f"{value.op} of v{value.arg} over the reduction axes"
    if isinstance(value, Gemm):
        return _gemm(value)
    if isinstance(value, HostCollective):
        return f"{value.text} with the other ranks, on the host"
    if isinstance(value, Attention):
        return _attention(value)
    return f"{'descending' if value.descending else 'ascending'} order of {_access(value.keys)}"


def _kernel(name: str, kernel: Kernel) -> list[str]:
    params = ", ".join(f"p{index}: {dtype.short}*" for index, dtype in enumerate(kernel.params))
    axes = [
        f"reduction i{axis} < {size}" if axis in kernel.reduction_axes else f"i{axis} < {size}"
        for axis, size in enumerate(kernel.domain.sizes)
    ]
    lines = [f"{name}({params}) for {', '.join(axes) or 'one point'}:"]
    lines += [f"  v{index}: {value.dtype.short} = {_instruction(value)}" for index, value in enumerate(kernel.values)]
    for store in kernel.stores:
        operator = "+=" if store.combine == "add" else f"{store.combine}="
        lines.append(f"  {_access(store.access)} {operator} v{store.value}")
    if kernel.check:
        lines.append(f"  check v{kernel.check.ok}, else report v{kernel.check.value}")
    return [*lines, ""]


def format_launches(launches: Mapping[str, Launch]) -> str:
    """Return each distinct kernel once, and then which of them each kernel of the graph runs, by its label."""
    distinct = dict.fromkeys(launch.kernel for launch in launches.values())
    names = {kernel: f"k{index}" for index, kernel in enumerate(distinct)}
    lines = [line for kernel, name in names.items() for line in _kernel(name, kernel)]
    lines += [f"kernel {label} runs {names[launch.kernel]}" for label, launch in launches.items()]
    return "\n".join([*lines, ""])
