"""Stand-ins for the classes of a model's results, which may need PyTorch."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any


class Record(dict[Any, Any]):
    """Stands for an instance of a class that is registered with PyTorch, such as transformers' `ModelOutput`.

    Its members can be had by key, as attributes and by position. The fields in `absent` are attributes that are None.
    """

    def __init__(self, members: Any = (), name: str = "Record", absent: tuple[str, ...] = ()) -> None:
        super().__init__(members)
        self._name, self._absent = name, absent

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name in self or name in vars(self).get("_absent", ()):
            return self.get(name)
        raise AttributeError(f"the result has no field {name!r}, only {list(self)}")

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if name.startswith("_") else self)[name] = value

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the members in order."""
        return tuple(self.values())

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def named_tuple(name: str, fields: tuple[str, ...], items: Sequence[Any]) -> Any:
    """Return a named tuple, which can be pickled although no module has its class."""
    return _tuple_class(name, fields)(*items)


@functools.cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make("Result", fields, rename=True)
    cls.__name__ = name
    cls.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))
    return cls
