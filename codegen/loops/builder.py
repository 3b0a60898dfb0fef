"""What every back end's function under construction can do, and the loops and index arithmetic built on that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, Protocol, TypeVar

from gradkiln.codegen.loops.registers import Register
from gradkiln.ir.sizes import Dim
from gradkiln.ir.types import Scalar

R = TypeVar("R", bound=Register)


class Mutable(Protocol[R]):
    """A variable in generated code."""

    @property
    def slot(self) -> str:
        """Its name there."""

    def get(self) -> R:
        """Return the current value."""

    def set(self, value: R) -> None:
        """Replace the value."""


class FunctionBuilder(ABC, Generic[R]):
    """Appends code to a function. Python's `with` blocks become the blocks of the generated code.

    So `with fn.loop(0, n) as i:` emits a loop, and runs its Python body once. A Python `for` unrolls.
    """

    @abstractmethod
    def constant(self, value: Scalar) -> R:
        """Return a number, by default as an index."""

    @abstractmethod
    def variable(self, initial: R) -> Mutable[R]:
        """Return a register that can be set again."""

    @abstractmethod
    def when(self, condition: R) -> AbstractContextManager[None]:
        """Run the enclosed code only if a scalar condition holds."""

    @abstractmethod
    def repeat(self, condition: Callable[[], R]) -> AbstractContextManager[None]:
        """Run the enclosed code for as long as a scalar condition holds."""

    @abstractmethod
    def _while_below(self, index: Mutable[R], stop: R | int) -> AbstractContextManager[None]:
        """Run the enclosed code for as long as `index < stop`."""

    def integer(self, value: R | Dim) -> R:
        """Return an index as a register."""
        return value if isinstance(value, Register) else self.constant(value)

    @contextmanager
    def loop(self, start: R | Dim, stop: R | Dim, step: R | Dim = 1) -> Iterator[R]:
        """Run the enclosed code for each index of a range. A range known to have one index needs no loop."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield self.constant(start)
            return
        index = self.variable(self.integer(start))
        with self._while_below(index, stop):
            current = index.get()
            yield current
            index.set(current + step)


def unravel(number: R, axes: Mapping[int, Dim]) -> dict[int, R]:
    """Turn a flat index into an index for each of `axes`, of which the last runs fastest."""
    if not axes:
        return {}
    outermost, *inner = axes
    indices = {}
    for axis in reversed(inner):
        number, indices[axis] = divmod(number, axes[axis])
    return {outermost: number, **indices}
