"""The limits of element types."""

from __future__ import annotations

from gradkiln._ops.arguments import as_dtype
from gradkiln.ir.types import BOOL, F32, DType

__all__ = ["finfo", "get_default_dtype", "iinfo", "set_default_dtype"]


class finfo:
    """The `bits`, `eps`, `min`, `max` and smallest normal number, `tiny`, of a floating-point type."""

    def __init__(self, type: DType = F32) -> None:
        if not as_dtype(type).is_floating_point:
            raise TypeError(f"finfo needs a floating-point type, not {type}; use iinfo")
        limits = as_dtype(type)._limits()
        self.bits = int(limits.bits)
        self.eps, self.min, self.max = float(limits.eps), float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)


class iinfo:
    """The `bits`, `min` and `max` of an integer type."""

    def __init__(self, type: DType) -> None:
        if as_dtype(type).is_floating_point or as_dtype(type) is BOOL:
            raise TypeError(f"iinfo needs an integer type, not {type}; use finfo")
        limits = as_dtype(type)._limits()
        self.bits, self.min, self.max = limits.bits, int(limits.min), int(limits.max)


def get_default_dtype() -> DType:
    """Return the type that Python floats become, which is always float32."""
    return F32


def set_default_dtype(d: DType) -> None:
    """Accept float32, which is the only default."""
    if d is not F32:
        raise NotImplementedError(f"the default dtype cannot be {d}; pass dtype=, or convert the module")
