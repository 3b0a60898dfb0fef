"""Where a module keeps its quantised weights.

For a weight `w`, the table of parameters holds None, the table `_encodings` says how it is stored, and the buffers
`w_codes` and `w_scales` hold the numbers. So all that saves, loads, moves, freezes or exports state sees plain tensors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from gradkiln._core.modules import ModuleBase
from gradkiln._ops.creation import empty
from gradkiln._ops.encodings import Encoding
from gradkiln._tensor import Tensor


def encodings_of(module: ModuleBase) -> dict[str, Encoding]:
    """Return how this very module's quantised weights are stored, by their names."""
    encodings: dict[str, Encoding] = vars(module).get("_encodings", {})
    return encodings


def buffer_names(name: str, encoding: Encoding) -> list[str]:
    """Return the names of the buffers that hold a weight."""
    return [f"{name}_{part}" for part in encoding.parts]


def holds_codes(module: ModuleBase, buffer: str) -> bool:
    """Whether a buffer holds the codes of a quantised weight."""
    return any(buffer == buffer_names(name, encoding)[0] for name, encoding in encodings_of(module).items())


def _parts(module: ModuleBase, name: str) -> list[Tensor]:
    return [vars(module)["_buffers"][buffer] for buffer in buffer_names(name, encodings_of(module)[name])]


def stored(root: Any, *, recurse: bool = True) -> list[Tensor]:
    """Return the buffers of a module that hold quantised weights, each once."""
    owners = root.modules() if recurse else [root]
    parts = [part for module in owners for name in encodings_of(module) for part in _parts(module, name)]
    return list({id(part): part for part in parts}.values())


def other_buffers(root: Any, *, recurse: bool = True) -> list[Tensor]:
    """Return the rest of its buffers."""
    parts = set(map(id, stored(root, recurse=recurse)))
    return [buffer for buffer in root.buffers(recurse) if id(buffer) not in parts]


def install(module: ModuleBase, name: str, encoding: Encoding, parts: Sequence[Tensor]) -> None:
    """Put a quantised weight in the place of a parameter."""
    tables = vars(module)
    for buffer in buffer_names(name, encoding):
        if any(buffer in table for table in (tables, tables["_parameters"], tables["_buffers"], tables["_modules"])):
            raise ValueError(f"cannot quantise {encoding.name!r}, since its module already has a {buffer!r}; skip it")
    tables["_parameters"][name] = None
    tables["_buffers"].update(zip(buffer_names(name, encoding), parts, strict=True))
    tables.setdefault("_encodings", {})[name] = encoding


def discard(module: ModuleBase, name: str) -> None:
    """Forget a quantised weight, if there is one of that name."""
    if name in encodings_of(module):
        for buffer in buffer_names(name, encodings_of(module).pop(name)):
            del vars(module)["_buffers"][buffer]


def decoded(module: ModuleBase, name: str) -> Tensor | None:
    """Return a quantised weight, or None if there is none of that name."""
    encoding = encodings_of(module).get(name)
    return None if encoding is None else encoding.decode(*_parts(module, name))


def identity(module: ModuleBase, name: str) -> Tensor | None:
    """Return what a quantised weight has in common with those that are tied to it, or None if there is none."""
    return _parts(module, name)[0] if name in encodings_of(module) else None


def convert(module: ModuleBase, fn: Callable[[Tensor], Tensor]) -> None:
    """Do what `fn` does to a tensor to the quantised weights. A dtype changes only what they decode to."""
    for name, encoding in list(encodings_of(module).items()):
        parts = _parts(module, name)
        like = fn(empty(0, dtype=encoding.dtype, device=parts[0].device))
        if like.dtype is not encoding.dtype:
            encodings_of(module)[name] = dataclasses.replace(encoding, dtype=like.dtype)
        for part in parts:
            if part.device != like.device:
                part.data = part.data.to(like.device)


class DecodingTable(MutableMapping[str, Any]):
    """A module's table of parameters, with the quantised ones decoded as they are read."""

    def __init__(self, module: ModuleBase) -> None:
        self._module = module
        self._table: dict[str, Any] = vars(module)["_parameters"]

    def __getitem__(self, name: str) -> Any:
        return decoded(self._module, name) if self._table[name] is None else self._table[name]

    def __setitem__(self, name: str, value: Any) -> None:
        discard(self._module, name)
        self._table[name] = value

    def __delitem__(self, name: str) -> None:
        discard(self._module, name)
        del self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)
