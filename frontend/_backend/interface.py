"""All that the front-end asks of a device."""

from __future__ import annotations

import abc
from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol

from gradkiln.ir.graph import Graph
from gradkiln.ir.op import Op
from gradkiln.ir.types import Array, DType
from gradkiln.runtime.storage import Storage


class Runner(Protocol):
    """A program that is loaded on a device."""

    def __call__(
        self, addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = (), /
    ) -> list[Storage]:
        """Run on the inputs at these addresses. Those whose numbers are `on_host` lie in the host's memory.

        `sizes` are the values of the graph's symbols. If it cannot take them, `SizeError` is raised and nothing runs.
        """


class Backend(abc.ABC):
    """Builds and loads programs for one `device`, and allocates and copies data there.

    Data is strided elements, of the back end's own `data_type`. As NumPy's arrays do, it has a `copy` method.
    """

    device: str
    data_type: type

    @abc.abstractmethod
    def build(self, planned: Graph) -> Any:
        """Generate the program of a graph that has been through all the passes."""

    @abc.abstractmethod
    def load(self, program: Any) -> Runner:
        """Make a program ready to run, whether `build` or an artifact gave it."""

    def compile(self, graph: Graph) -> Runner:
        """Run the passes on a graph, build it, and load it."""
        # Imported here so that `import gradkiln` loads no pass.
        from gradkiln.passes.pipeline import run_passes

        return self.load(self.build(run_passes(graph)))

    @abc.abstractmethod
    def evaluate(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        """Apply one op at once. Operands may also be arrays on the host, such as numbers."""

    @abc.abstractmethod
    def storage(self, data: Any, dtype: DType) -> Storage:
        """Return a storage over the memory of contiguous data."""

    @abc.abstractmethod
    def address(self, data: Any) -> int:
        """Return the address of the first element."""

    @abc.abstractmethod
    def overlaps(self, a: Any, b: Any) -> bool:
        """Whether two pieces of data may share memory."""

    @abc.abstractmethod
    def contiguous(self, data: Any) -> Any:
        """Return the elements in row-major order, as kernels read them. They are copied only if they must be."""

    def copy(self, data: Any) -> Any:
        """Return the elements in row-major order, in new memory."""
        return data.copy()

    @abc.abstractmethod
    def assign(self, target: Any, data: Any) -> None:
        """Replace the elements of `target`, by data from this device or from the host. The two may overlap."""

    @abc.abstractmethod
    def from_host(self, array: Array) -> Any:
        """Return an array's elements on this device. The host's own back end copies nothing."""

    @abc.abstractmethod
    def to_host(self, data: Any) -> Array:
        """Return the elements in the host's memory. The host's own back end copies nothing."""
