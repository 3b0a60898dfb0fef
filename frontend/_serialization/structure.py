"""Takes nested state apart into named arrays and a description of the rest. docs/saving.md defines the format."""

from __future__ import annotations

import functools
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradkiln._core.pytorch import refuse_pytorch
from gradkiln._ops.arguments import Size
from gradkiln._ops.devices import device
from gradkiln._ops.random import Generator
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense
from gradkiln.ir.types import DTYPES, Array, DType
from gradkiln.nn.parameter import Parameter

VERSION = 1
VERSION_KEY, STRUCTURE_KEY = "gradkiln.version", "gradkiln.structure"
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "size": Size}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
# The copies of tensors that overlap may take this many times their memory, or this many bytes. Sliding windows over a
# data set would otherwise fill the disk.
_COPY_FACTOR, _COPY_BYTES = 4, 1 << 20


@functools.cache
def array_dtypes() -> dict[str, np.dtype[Any]]:
    """Return NumPy's dtypes by their safetensors code: those of tensors, and those that only arrays can have."""
    return {
        **{short.upper(): dtype.numpy for short, dtype in DTYPES.items()},
        **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)},
        "C64": np.dtype("complex64"),
    }


_TAGS = {cls: tag for tag, cls in (SEQUENCES | MAPPINGS).items()}
_Path = tuple[Any, ...]


def _place(path: _Path) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


class _Use(NamedTuple):
    """A tensor that was met: where, the record that awaits its layout, and the addresses that it spans."""

    path: _Path
    record: dict[str, Any]
    array: Array
    start: int
    end: int


def _overlapping(uses: list[_Use]) -> Iterator[list[_Use]]:
    """Yield the groups whose spans overlap, each by ascending address."""
    group: list[_Use] = []
    end = 0
    for use in sorted(uses, key=lambda use: use.start):
        if group and use.start >= end:
            yield group
            group = []
        group.append(use)
        end = max(end, use.end)
    if group:
        yield group


class _Describer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.uses: list[_Use] = []
        # Holding the tensors keeps their ids apart.
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._open: set[int] = set()

    def node(self, value: Any, path: _Path) -> Any:
        """Return the description of a value."""
        if id(value) in self._open:
            raise ValueError(f"cannot save {_place(path)}: it contains itself")
        self._open.add(id(value))
        node = self._describe(value, path)
        self._open.remove(id(value))
        return node

    def _describe(self, value: Any, path: _Path) -> Any:
        # Exact types, because a subclass would come back as something else.
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if cls in MAPPINGS.values():
            return {_TAGS[cls]: [[self.node(k, (*path, k)), self.node(v, (*path, k))] for k, v in value.items()]}
        if cls in SEQUENCES.values():
            return {_TAGS[cls]: [self.node(item, (*path, index)) for index, item in enumerate(value)]}
        if cls in (Tensor, Parameter):
            return {"tensor": self._tensor(value, path)}
        if cls is np.ndarray or isinstance(value, np.generic):
            if value.dtype.newbyteorder("=") not in array_dtypes().values():
                raise TypeError(f"cannot save {_place(path)}: safetensors has no dtype {value.dtype}")
            return {"array" if cls is np.ndarray else "scalar": self._store(value, path)}
        if cls is Generator:
            return {"generator": self.node(value.get_state(), path)}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls is DType:
            return {"dtype": value.name}
        if cls is device:
            return {"device": str(value)}
        refuse_pytorch(value, f"cannot save {_place(path)}, which")
        advice = "its state_dict()" if hasattr(value, "state_dict") else "plain containers, numbers and tensors"
        raise TypeError(f"cannot save {_place(path)}, which is a {cls.__name__}; save {advice} instead")

    def _tensor(self, tensor: Tensor, path: _Path) -> int:
        if id(tensor) not in self._numbers:
            record: dict[str, Any] = {"parameter": type(tensor) is Parameter, "requires_grad": tensor.requires_grad}
            if vars(tensor):
                record["attributes"] = self.node(vars(tensor), (*path, "__dict__"))
            array = tensor.numpy(force=True)
            self._numbers[id(tensor)] = len(self.uses), tensor
            start, end = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
            self.uses.append(_Use(path, record, array, start, end))
        return self._numbers[id(tensor)][0]

    def _store(self, array: Array, path: _Path) -> str:
        """Add an entry, named so that other programs find a flat state dict's tensors under its keys."""
        name = stem = ".".join(map(str, path)).encode(errors="backslashreplace").decode() or "value"
        while name in self.arrays or name == "__metadata__":
            name = f"{stem}#{len(self.arrays)}" if name == stem else name + "#"
        self.arrays[name] = np.asarray(array, order="C")
        return name

    def store_shared(self, group: list[_Use]) -> None:
        """Store tensors whose spans overlap, with what they share stored once, and complete their records."""
        first = group[0]
        for use in group:
            if use.array.dtype != first.array.dtype or (use.start - first.start) % first.array.itemsize:
                places = f"{_place(first.path)} and {_place(use.path)}"
                raise RuntimeError(f"cannot save {places}, which view the same memory as different types; clone() one")
        # Tied weights are one view under several names.
        views: dict[tuple[Any, ...], list[_Use]] = {}
        for use in group:
            views.setdefault((use.start, use.array.shape, use.array.strides), []).append(use)
        distinct = [uses[0] for uses in views.values()]
        size = first.array.itemsize
        span = max(use.end for use in group) - first.start
        if not _share_an_element(distinct, span // size):
            for uses in views.values():
                entry = self._store(uses[0].array, uses[0].path)
                shape = uses[0].array.shape
                for use in uses:
                    use.record.update(entry=entry, shape=shape, strides=dense(shape).strides, offset=0)
            return
        whole = next((use for use in group if use.array.flags.c_contiguous and use.array.nbytes == span), None)
        if whole is not None:
            entry = self._store(whole.array, whole.path)
        else:
            # Not under a tensor's own name, where other programs would take it for that tensor.
            entry = self._store(_spanned(first.array, span), (*first.path, "storage"))
        for use in group:
            use.record.update(entry=entry, shape=use.array.shape, offset=(use.start - first.start) // size)
            use.record["strides"] = [stride // size for stride in use.array.strides]
        # Other programs know nothing of records, and find these tensors only as copies.
        parts = [use for use in distinct if use is not whole]
        if sum(use.array.nbytes for use in parts) <= max(_COPY_FACTOR * span, _COPY_BYTES):
            for use in parts:
                self._store(use.array, use.path)


def _share_an_element(uses: list[_Use], length: int) -> bool:
    """Whether tensors of one dtype, which span `length` elements, overlap and do not merely interleave."""
    if len(uses) == 1:
        return False
    total = sum(use.array.size for use in uses)
    if total > length:
        return True
    covered = np.zeros(length, bool)
    size = uses[0].array.itemsize
    for use in uses:
        offset = (use.array.ctypes.data - uses[0].start) // size
        strides = [stride // size for stride in use.array.strides]
        np.ndarray(use.array.shape, bool, covered, offset, strides)[...] = True
    return int(np.count_nonzero(covered)) < total


def _spanned(array: Array, nbytes: int) -> Array:
    """Return the memory that starts at an array's first element, as a vector."""
    # Through integers, because `as_strided` knows only NumPy's own dtypes.
    words = array.view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(words, (nbytes // array.itemsize,), (array.itemsize,)).view(array.dtype)


def describe(obj: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the entries and the metadata of the safetensors file that holds `obj`."""
    describer = _Describer()
    root = describer.node(obj, ())
    for group in _overlapping(describer.uses):
        describer.store_shared(group)
    structure = json.dumps({"root": root, "tensors": [use.record for use in describer.uses]}, separators=(",", ":"))
    # Libraries that read safetensors look at "format" to learn whose conventions the weights follow.
    return describer.arrays, {"format": "pt", VERSION_KEY: str(VERSION), STRUCTURE_KEY: structure}
