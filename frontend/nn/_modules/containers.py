"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, MutableMapping, ValuesView
from typing import Any, ClassVar, Self, TypeAlias

from gradkiln._ops.encodings import is_decoded
from gradkiln._tensor import Tensor
from gradkiln.nn._modules.module import Module
from gradkiln.nn._modules.quantized import DecodingTable, encodings_of
from gradkiln.nn.parameter import Parameter

_Pairs: TypeAlias = "Mapping[str, Any] | Iterable[tuple[str, Any]] | _Named"


class _Container(Module):
    """A view of one of the module's own tables."""

    _HOLDS_PARAMETERS: ClassVar[bool] = False

    def _entries(self) -> MutableMapping[str, Any]:
        if not self._HOLDS_PARAMETERS:
            return self._modules
        return DecodingTable(self) if encodings_of(self) else self._parameters

    def _put(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a key must be a string, but got {type(name).__name__}")
        if not self._HOLDS_PARAMETERS:
            self.add_module(name, value)
        elif isinstance(value, Tensor) and not isinstance(value, Parameter):
            self.register_parameter(name, Parameter(value, not is_decoded(value)))
        else:
            self.register_parameter(name, value)

    def __len__(self) -> int:
        return len(self._entries())

    def extra_repr(self) -> str:
        """Return a line for each parameter."""
        return "\n".join(f"({name}): {p.dtype.name}{list(p.shape)}" for name, p in self.named_parameters("", False))


class _Ordered(_Container):
    """Entries by position."""

    def _name(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range")
        return list(self._entries())[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        return self._slice(index) if isinstance(index, slice) else self._entries()[self._name(index)]

    def _slice(self, index: slice) -> _Ordered:
        return (ParameterList if self._HOLDS_PARAMETERS else ModuleList)(list(self)[index])

    def __setitem__(self, index: int, value: Any) -> None:
        self._put(self._name(index), value)

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def append(self, module: Any) -> Self:
        """Add an entry at the end."""
        # A slice of a Sequential keeps its names, so the next number may be taken.
        number = len(self)
        while str(number) in self._entries():
            number += 1
        self._put(str(number), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add entries at the end."""
        for module in list(modules):
            self.append(module)
        return self


class _OrderedModules(_Ordered):
    """Submodules by position. Inserting or removing one numbers them all anew."""

    def _renumber(self, modules: list[Module]) -> None:
        self._modules.clear()
        self.extend(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before the position `index`."""
        if not -len(self) <= operator.index(index) <= len(self):
            raise IndexError(f"index {index} is out of range")
        *modules, added = self.append(module)
        modules.insert(index, added)
        self._renumber(modules)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove a module, or a slice of them, and return it."""
        removed = self[key]
        del self[key]
        return removed


class Sequential(_OrderedModules):
    """Applies modules in turn. Takes the modules, or one `OrderedDict` that names them."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], OrderedDict):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def _slice(self, index: slice) -> Sequential:
        return Sequential(OrderedDict(list(self._modules.items())[index]))

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to a Sequential, not a {type(other).__name__}")
        return Sequential(*self, *other)

    def __mul__(self, count: int) -> Sequential:
        if operator.index(count) <= 0:
            raise ValueError(f"a Sequential must be repeated at least once, not {count} times")
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        return self.extend((self * count)[len(self) :])

    def forward(self, input: Any) -> Any:
        """Pass each module's result to the next."""
        for module in self:
            input = module(input)
        return input


class ModuleList(_OrderedModules):
    """A list of submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_Ordered):
    """A list of parameters. A plain tensor becomes one as it is added."""

    _HOLDS_PARAMETERS = True

    def __init__(self, values: Iterable[Tensor | None] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class _Named(_Container):
    """Entries by name."""

    def update(self, modules: _Pairs) -> None:
        """Add or replace entries."""
        for name, value in dict(modules).items():
            self[name] = value

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._put(key, value)

    def __delitem__(self, key: str) -> None:
        del self._entries()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __contains__(self, key: str) -> bool:
        return key in self._entries()

    def keys(self) -> KeysView[str]:
        """Return the names."""
        return self._entries().keys()

    def values(self) -> ValuesView[Any]:
        """Return the entries."""
        return self._entries().values()

    def items(self) -> ItemsView[str, Any]:
        """Return the names with their entries."""
        return self._entries().items()

    def pop(self, key: str) -> Any:
        """Remove an entry, and return it."""
        return self._entries().pop(key)

    def clear(self) -> None:
        """Remove every entry."""
        self._entries().clear()


class ModuleDict(_Named):
    """Submodules by name."""

    def __init__(self, modules: _Pairs | None = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_Named):
    """Parameters by name. A plain tensor becomes one as it is added."""

    _HOLDS_PARAMETERS = True

    def __init__(self, parameters: _Pairs | None = None) -> None:
        super().__init__()
        self.update(parameters or ())

    def update(self, parameters: _Pairs) -> None:
        """Add or replace parameters. Those of a plain dict come in the order of their names, as in PyTorch."""
        is_plain = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        super().update(sorted(dict(parameters).items()) if is_plain else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a parameter, or `default` if there is none of that name."""
        return self._entries().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Return a parameter, after adding `default` if there is none of that name."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove the parameter that was added last, and return it with its name."""
        name = next(reversed(self), "")
        return name, self.pop(name)

    def copy(self) -> ParameterDict:
        """Return another container of the same parameters."""
        return ParameterDict(self)

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> ParameterDict:
        """Return a new container that holds `default` under each name."""
        return ParameterDict([(key, default) for key in keys])

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._parameters)

    def __or__(self, other: ParameterDict) -> ParameterDict:
        return self.copy().__ior__(other)

    def __ior__(self, other: ParameterDict) -> Self:
        self.update(other)
        return self
