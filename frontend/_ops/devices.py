"""Where a tensor lives, and how its elements are ordered there."""

from __future__ import annotations

import enum
import re
import threading
from dataclasses import dataclass
from typing import Any

from gradkiln._core.modes import modes
from gradkiln._core.pytorch import refuse_pytorch
from gradkiln._core.tensors import TensorBase, impl_of
from gradkiln.ir.layout import Layout
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.storage import CPU, CUDA

__all__ = [
    "contiguous_format", "device", "get_default_device", "memory_format", "preserve_format", "set_default_device",
]  # fmt: skip


class _OuterDefaults(threading.local):
    stack: tuple[str, ...] = ()


_outer_defaults = _OuterDefaults()


@dataclass(frozen=True, init=False)
class device:
    """The name of a device. Any can be named, but tensors live only on the CPU and on the first CUDA device."""

    type: str
    index: int | None

    def __init__(self, type: str | device = "cpu", index: int | None = None) -> None:
        match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(type))
        if not match:
            raise RuntimeError(f"expected a device such as 'cpu', but got {type!r}")
        object.__setattr__(self, "type", match[1])
        object.__setattr__(self, "index", int(match[2]) if match[2] else index)

    def __enter__(self) -> device:
        chosen = resolve_device(self)
        _outer_defaults.stack = (*_outer_defaults.stack, modes.device)
        modes.device = chosen
        return self

    def __exit__(self, *error: object) -> None:
        modes.device = _outer_defaults.stack[-1]
        _outer_defaults.stack = _outer_defaults.stack[:-1]

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DEVICES = {CPU: device(), CUDA: device("cuda", 0)}


def resolve_device(where: Any) -> str:
    """Return the full name of a device, or for None that of the default one. Refuse one that is not there."""
    if where is None:
        return modes.device
    name = f"cuda:{where}" if type(where) is int else str(where)
    if name in ("cpu", "cpu:0"):
        return CPU
    if name not in ("cuda", "cuda:0"):
        refuse_pytorch(where, "the argument")
        raise RuntimeError(f"device {name!r} is not available; gradkiln runs on 'cpu' and on 'cuda:0'")
    driver()
    return CUDA


def set_default_device(device: Any) -> None:
    """Choose where this thread's new tensors live."""
    modes.device = CPU if device is None else resolve_device(device)


def get_default_device() -> device:
    """Return where new tensors live."""
    return DEVICES[modes.device]


class memory_format(enum.Enum):
    """How the dimensions of a new tensor lie in memory: in row-major order, or as in the tensor that it is like."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()


contiguous_format, preserve_format = memory_format


def ordered_like(model: TensorBase, format: memory_format) -> Layout | None:
    """Return the layout whose order of axes a new tensor takes, or None for row-major order."""
    return impl_of(model).layout if memory_format(format) is preserve_format else None
