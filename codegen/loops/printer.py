"""The loop IR as text, for people to read."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.loops.kernel import (
    Access,
    Apply,
    Constant,
    Fold,
    Instruction,
    Kernel,
    Load,
    Position,
    Product,
)
from gradkiln.codegen.loops.lowering import Launch


def _sum(strides: Sequence[int], *extra: tuple[str, int]) -> str:
    terms = [*((f"i{axis}", stride) for axis, stride in enumerate(strides)), *extra]
    return " + ".join(name if stride == 1 else f"{stride}*{name}" for name, stride in terms if stride) or "0"


def _access(access: Access, *extra: tuple[str, int]) -> str:
    if lookup := access.lookup:
        extra = (*extra, (f"clamp(v{lookup.index}, {lookup.size})", lookup.stride))
    return f"p{access.param}[{_sum(access.strides, *extra)}]"


def _instruction(value: Instruction) -> str:
    if isinstance(value, Constant):
        return value.literal
    if isinstance(value, Position):
        return f"{_sum(value.strides)} + {value.offset}"
    if isinstance(value, Load):
        return _access(value.access)
    if isinstance(value, Apply):
        return f"{value.op}({', '.join(f'v{arg}' for arg in value.args)})"
    if isinstance(value, Fold):
        return f"{value.op} of v{value.arg} over the serial axes"
    if isinstance(value, Product):
        left, right = _access(value.left, ("k", value.steps[0])), _access(value.right, ("k", value.steps[1]))
        return f"sum of {left} * {right} for k < {value.depth}"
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
