"""Sources: records that say how an object is reached from the roots of a call, as in TorchDynamo.

`model.layers[0]` is `Item(Item(Attribute(model, "__dict__"), "layers"), 0)`. Sources are compared by identity, like
SSA values: one record is one read, whose result all its users share.

`read` serves to explain a miss. Each call runs the text that `script.py` makes instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

from gradkiln._capture.guarding.miss import Roots
from gradkiln._capture.guarding.watching.holders import item, member
from gradkiln._capture.guarding.watching.objects import MISSING
from gradkiln._core.modes import Autocast
from gradkiln.ir.sizes import symbols_of, value_at

_T = TypeVar("_T")


@dataclass_transform(eq_default=False, frozen_default=True)
def record(cls: type[_T]) -> type[_T]:
    """Make a class a small immutable record. It is compared by identity, so no `__eq__` of the user's ever runs."""
    return dataclass(frozen=True, slots=True, eq=False)(cls)


@record
class Source:
    """A way to an object."""

    def read(self, roots: Roots) -> Any:
        """Return the object to which it leads in a call, or `MISSING` if the last place on the way is empty."""
        return Reader(roots).read(self)

    def follow(self, reader: Reader) -> Any:
        """Take the last step of the way. The `reader` gives the objects of the sources that it builds on."""
        raise NotImplementedError


class Reader:
    """Reads sources in one call, each at most once: where steps share operands, the ways to one multiply."""

    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self._found: dict[Source, Any] = {}

    def read(self, source: Source) -> Any:
        """Return the object to which a source leads."""
        if source not in self._found:
            self._found[source] = source.follow(self)
        return self._found[source]


@record
class Root(Source):
    """The function, its positional arguments or its keyword arguments."""

    name: str
    index: int

    def follow(self, reader: Reader) -> Any:
        return reader.roots[self.index]


FUNCTION, ARGS, KWARGS = Root("function", 0), Root("args", 1), Root("kwargs", 2)


@record
class Constant(Source):
    """One object, the same in every call. The guards keep it alive."""

    obj: Any

    def follow(self, reader: Reader) -> Any:
        return self.obj


@record
class Attribute(Source):
    """An attribute that native code provides, such as a slot or `__dict__`. Any other is an `Item` of a `__dict__`.

    It `is_plain` if it was set, and ordinary lookup finds it without running Python code.
    """

    base: Source
    name: str
    is_plain: bool = True

    def follow(self, reader: Reader) -> Any:
        return member(reader.read(self.base), self.name)


@record
class Item(Source):
    """What a container has under a key or at an index, whatever methods a subclass overrides.

    It `is_plain` if it was there, and the container is of no subclass.
    """

    base: Source
    key: Source
    is_plain: bool = True
    in_mapping: bool = True

    def follow(self, reader: Reader) -> Any:
        return item(reader.read(self.base), reader.read(self.key))


@record
class Element(Source):
    """One of the things that iterating gives. A `HasElements` guard reads them all at once."""

    base: Source
    index: int

    def follow(self, reader: Reader) -> Any:
        return next(itertools.islice(reader.read(self.base), self.index, None), MISSING)


@record
class Tuple(Source):
    """A new tuple of other objects."""

    elements: tuple[Source, ...]

    def follow(self, reader: Reader) -> Any:
        return tuple(map(reader.read, self.elements))


@record
class Call(Source):
    """The result of a built-in function or one of gradkiln's: a view of a container, say, or a sum of settings."""

    function: Callable[..., Any]
    operands: tuple[Source, ...]

    def follow(self, reader: Reader) -> Any:
        result = self.function(*map(reader.read, self.operands))
        # The reader gives the result to all its users, and the first would use an iterator up.
        return tuple(result) if isinstance(result, Iterator) else result


@record
class CachedCall(Source):
    """The result of a function that is harmless to call again, such as one under `functools.cache`."""

    function: Source
    args: Source
    kwargs: tuple[tuple[str, Source], ...]
    grad_enabled: bool
    autocast: Autocast

    def follow(self, reader: Reader) -> Any:
        raise LookupError("a cache may have dropped the result, and an explanation must not run the user's function")


@record
class Address(Source):
    """Where the first element of a tensor lies, given its `TensorImpl`. A `HasSignature` guard reads it.

    The guard reads the `storage` in the same step, and the address is valid for as long as that is held.
    """

    impl: Source
    storage: Source

    def follow(self, reader: Reader) -> Any:
        return reader.read(self.impl).bind()[1]


@record
class Signature(Source):
    """What `TensorImpl.bind` says of a tensor's memory, given its impl. A `HasVaryingSignature` guard reads it."""

    impl: Source

    def follow(self, reader: Reader) -> Any:
        return reader.read(self.impl).bind()[0]


@record
class Sized(Source):
    """A size, or nested tuples such as a layout, at each call's values of the `symbols`, which are found by name."""

    value: Any
    symbols: Mapping[str, Source]

    def follow(self, reader: Reader) -> Any:
        bindings = {symbol: reader.read(self.symbols[symbol.name]) for symbol in symbols_of(self.value)}
        return value_at(self.value, bindings)


@record
class Within(Source):
    """The address that lies `nbytes` into a `bytes`, which a guard has made and the call keeps until it ends."""

    packed: Source
    nbytes: int

    def follow(self, reader: Reader) -> Any:
        raise LookupError("the bytes of a call are gone once it has ended")


@record
class Before(Source):
    """The address that lies `nbytes` before another."""

    address: Source
    nbytes: int

    def follow(self, reader: Reader) -> Any:
        return reader.read(self.address) - self.nbytes
