"""Where a tensor lives, and how its elements are ordered there."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from typing import Any

from gradkiln._core.tensors import TensorBase, impl_of
from gradkiln.ir.layout import Layout

__all__ = [
    "contiguous_format", "device", "get_default_device", "memory_format", "preserve_format", "set_default_device",
]  # fmt: skip


@dataclass(frozen=True, init=False)
class device:
    """The name of a device. Any can be named, but tensors live only on the CPU."""

    type: str
    index: int | None

    def __init__(self, type: str | device = "cpu", index: int | None = None) -> None:
        match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(type))
        if not match:
            raise RuntimeError(f"expected a device such as 'cpu', but got {type!r}")
        object.__setattr__(self, "type", match[1])
        object.__setattr__(self, "index", int(match[2]) if match[2] else index)

    def __enter__(self) -> device:
        check_device(self)
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"


CPU = device()


def check_device(where: Any) -> None:
    """Refuse any device but the CPU."""
    if where is not None and str(where) not in ("cpu", "cpu:0"):
        raise RuntimeError(f"device {str(where)!r} is not available; gradkiln runs on 'cpu'")


def set_default_device(device: Any) -> None:
    """Choose where new tensors live, which can only be the CPU."""
    check_device(device)


def get_default_device() -> device:
    """Return where new tensors live."""
    return CPU


class memory_format(enum.Enum):
    """How the dimensions of a new tensor lie in memory: in row-major order, or as those of its model do."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()


contiguous_format, preserve_format = memory_format


def ordered_like(model: TensorBase, format: memory_format) -> Layout | None:
    """Return the layout whose order of axes a new tensor takes, or None for row-major order."""
    return impl_of(model).layout if memory_format(format) is preserve_format else None
