"""Guards: records of what must hold for a call to do just what the trace did.

A guard says what is checked, of which `Source`. `finding.py` and `inputs.py` make them, `merging.py` makes them fewer,
and `writing.py` turns them into Python. They are checked in order, and each may rely on those before it: an object's
type is checked before anything is read from it. A guard also fails if reading its source raises.

A guard that has failed explains itself (see `miss.py`). It refers to nothing that the generated code does not need.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from gradkiln._capture.guarding.checks import Touched
from gradkiln._capture.guarding.miss import Roots
from gradkiln._capture.guarding.showing import class_name, show, show_change
from gradkiln._capture.guarding.sources import Element, Source, Tuple, record
from gradkiln._capture.guarding.watching.holders import base_of, item
from gradkiln._capture.guarding.watching.objects import MISSING, is_same
from gradkiln.ir.graph import Location
from gradkiln.ir.types import Array

_NOW_SHARED = "one object is now reached in two places that held different ones"


@record
class Guard:
    """`path` spells the `source` as the user would, and `line` is where the traced call read it."""

    source: Source
    path: str
    line: Location | None

    def reason(self) -> str:
        """Say what has changed, given that the guard has failed."""
        raise NotImplementedError

    def now(self, roots: Roots) -> str:
        """Say what a call finds instead, if that adds anything to the reason."""
        return ""

    def cause(self, roots: Roots) -> str:
        """Return the reason, the line, and what a call finds instead."""
        text = f"{self.reason()} (see {self.line})" if self.line else self.reason()
        # Another thread may since have changed the way to the source, and a `CachedCall` refuses to be read.
        with contextlib.suppress(Exception):
            if now := self.now(roots):
                return f"{text}; {now}"
        return text


# Objects.


@record
class IsReadable(Guard):
    """The source can be read. This is the one time that it is: later guards and the replay use what is found here."""

    def reason(self) -> str:
        return f"{self.path} is gone"


@record
class IsPresent(Guard):
    """The place holds something, no matter what."""

    def reason(self) -> str:
        return f"{self.path} is gone"


@record
class IsAbsent(Guard):
    """The place holds nothing."""

    def reason(self) -> str:
        return f"{self.path} now exists"

    def now(self, roots: Roots) -> str:
        return f"it is {show(self.source.read(roots))}"


@record
class HasType(Guard):
    """The object is of exactly this class."""

    cls: type

    def reason(self) -> str:
        return f"{self.path} is no longer a {class_name(self.cls)}"

    def now(self, roots: Roots) -> str:
        return f"it is now {show(self.source.read(roots))}"


@record
class HasValue(Guard):
    """The object equals a constant, strictly: 0, 0.0, -0.0 and False all differ, and NaN equals itself."""

    value: Any

    def reason(self) -> str:
        return f"{self.path} is no longer {show(self.value)}"

    def now(self, roots: Roots) -> str:
        return f"it is now {show(self.source.read(roots))}"


@record
class HasMode(HasValue):
    """One of the thread's modes has this value."""

    def reason(self) -> str:
        return f"{self.path} has changed"

    def now(self, roots: Roots) -> str:
        return show_change("it", self.value, self.source.read(roots))


@record
class IsObject(Guard):
    """It is this very object."""

    obj: Any

    def reason(self) -> str:
        return f"{self.path} is another object"

    def now(self, roots: Roots) -> str:
        return show_change("it", self.obj, self.source.read(roots))


@record
class IsAlias(Guard):
    """It is the object to which an earlier source leads. If it `may_be_equal`, an equal constant will also do."""

    other: Source
    other_path: str
    may_be_equal: bool

    def reason(self) -> str:
        return f"{self.path} is no longer the same as {self.other_path}"

    def now(self, roots: Roots) -> str:
        return f"it is now {show(self.source.read(roots))}"


@record
class AreDistinct(Guard):
    """No two of some objects are one."""

    source: Tuple

    def reason(self) -> str:
        return _NOW_SHARED

    def now(self, roots: Roots) -> str:
        objs = self.source.read(roots)
        counts = Counter(map(id, objs))
        return next(f"it is {show(obj)}" for obj in objs if counts[id(obj)] > 1)


@record
class AreNoneOf(Guard):
    """None of some objects is among those, in bulk data, that have these `ids`."""

    source: Tuple
    ids: Set[int]

    def reason(self) -> str:
        return _NOW_SHARED

    def now(self, roots: Roots) -> str:
        return next(f"it is {show(obj)}" for obj in self.source.read(roots) if id(obj) in self.ids)


# Containers. For an instance of a subclass, `base` is the built-in class whose methods show its true contents.


def _length(container: Any) -> int:
    return int(base_of(container).__len__(container))


@record
class HasLength(Guard):
    """The container has so many elements, or the `__dict__` so many attributes."""

    base: type | None
    length: int
    counts_attributes: bool

    def reason(self) -> str:
        what = "the number of attributes" if self.counts_attributes else "the length"
        return f"{what} of {self.path} is no longer {self.length}"

    def now(self, roots: Roots) -> str:
        return f"it is now {_length(self.source.read(roots))}"


@record
class IsEmpty(Guard):
    """The container has no element."""

    base: type | None

    def reason(self) -> str:
        return f"{self.path} is no longer empty"

    def now(self, roots: Roots) -> str:
        return f"its length is now {_length(self.source.read(roots))}"


@record
class IsNotEmpty(Guard):
    """The container has some element."""

    base: type | None

    def reason(self) -> str:
        return f"{self.path} is now empty"


@record
class LacksKeys(Guard):
    """The mapping has none of some constant keys. `key_paths` spell them, unless there are too many to name."""

    base: type | None
    keys: tuple[Any, ...]
    key_paths: tuple[str, ...]
    # Whether it is likely to have no key at all, which is quicker to see.
    was_empty: bool

    def reason(self) -> str:
        if self.key_paths:
            return f"{' or '.join(self.key_paths)} now exists"
        return f"{self.path} has a new entry that is looked for"

    def now(self, roots: Roots) -> str:
        mapping = self.source.read(roots)
        for key in self.keys:
            if (value := item(mapping, key)) is not MISSING:
                return f"{show(key)} is {show(value)}"
        return ""


@record
class HasElements(Guard):
    """Iterating gives exactly as many objects as there are `elements`, which later guards are about."""

    elements: tuple[Element, ...]

    def reason(self) -> str:
        return f"the length of {self.path} is no longer {len(self.elements)}"

    def now(self, roots: Roots) -> str:
        return f"it is now {len(list(self.source.read(roots)))}"


@record
class HasContents(Guard):
    """Iterating gives these very objects, or equal constants. A loop checks them."""

    contents: Sequence[Any]

    def reason(self) -> str:
        return f"the contents of {self.path} have changed"

    def now(self, roots: Roots) -> str:
        found = list(self.source.read(roots))
        if len(found) != len(self.contents):
            return show_change("their number", len(self.contents), len(found))
        for index, (old, new) in enumerate(zip(self.contents, found, strict=True)):
            if not is_same(new, old):
                return show_change(f"element {index}", old, new)
        return ""


@record
class HasStrings(HasContents):
    """Iterating gives strings that equal these, such as the keys of a dict."""

    contents: tuple[str, ...]


@record
class InBulk(Guard):
    """All the `guards` hold, of the objects within one long container.

    Each is about a `Constant` or one place in it, and they differ in little but their constants, so loops check them.
    """

    guards: tuple[Guard, ...]

    def reason(self) -> str:
        return f"the contents of {self.path} have changed"


# NumPy's arrays, and generators of random numbers.


@record
class HasData(Guard):
    """The array or buffer has the type and the bytes of `data`."""

    data: Array

    def reason(self) -> str:
        return f"the array {self.path} has changed; pass a tensor instead"

    def now(self, roots: Roots) -> str:
        old, new = self.data, np.asarray(self.source.read(roots))
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return f"it was {old.dtype}{list(old.shape)} and is now {new.dtype}{list(new.shape)}"
        differs = np.frombuffer(old.tobytes(), np.uint8) != np.frombuffer(new.tobytes(), np.uint8)
        index = int(differs.argmax()) // old.itemsize
        return show_change(f"element {index}", old.item(index), new.item(index))


@record
class IsUndrawn(Guard):
    """The generator has this state."""

    state: bytes

    def reason(self) -> str:
        return f"{self.path} has been drawn from"


# Symbolic scalars. The `path` is that of the setting, the argument or the size from which one is computed.


@record
class IsComputable(IsReadable):
    """One step of arithmetic raises nothing."""

    def reason(self) -> str:
        return f"arithmetic on {self.path} now fails"


@record
class HasScalarType(HasType):
    """A symbolic scalar is of this class, whatever its value."""

    def reason(self) -> str:
        return f"{self.path} has another type"


@record
class HasScalarValue(HasValue):
    """What Python code has learnt of a symbolic scalar, by comparing or converting it, is still so."""

    def reason(self) -> str:
        return f"Python code depends on {self.path}, which has changed"

    def now(self, roots: Roots) -> str:
        return show_change("what it saw", self.value, self.source.read(roots))


@record
class FitFloats(IsReadable):
    """The symbolic scalars that the program takes can be packed for it, which an integer may be too large for."""

    def reason(self) -> str:
        return "a number no longer fits a float"


# The shortcut.


@record
class IsUnchanged(Guard):
    """The objects lie at these `ids`, and some `words` of memory have their values, so the guards that they imply hold.

    Checking reads the sources that those guards would, whose objects are `found` at known addresses.
    """

    source: Tuple
    ids: tuple[int, ...]
    words: bytes
    found: Mapping[Source, int]


# Other threads.


@record
class IsAdmitted(Guard):
    """No other thread's trace has claimed what the call touches. If one has, `claims.in_turn` waits and tries again."""

    source: Tuple
    touched: Touched

    def reason(self) -> str:
        return "another thread is tracing a call that shares its state"


# Questions.


@record
class HasAnswer(Guard):
    """A question that the trace asked (see `Trace.ask`) has the same answer.

    Asking may involve other ranks, so it comes after all other guards, and is not repeated to explain a miss.
    """

    answer: Any
    meaning: str

    def reason(self) -> str:
        return self.meaning
