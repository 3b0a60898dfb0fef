"""Traces one entry point."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradkiln._capture.trace import Trace, named_arguments
from gradkiln._ops.creation import tensor
from gradkiln._tensor import Tensor
from gradkiln.aot._trees import flatten, with_tensors
from gradkiln.ir.graph import Value
from gradkiln.runtime.artifact.manifest import Tree


class Source(NamedTuple):
    """What is exported under a name. The `inputs` are contiguous copies of the examples, apart from all else."""

    name: str
    function: Callable[..., Any]
    arguments: Tree
    inputs: list[tuple[str, Tensor]]
    examples: list[Any]

    @staticmethod
    def of(name: object, pair: object) -> Source:
        """Check what the user gave."""
        if not (isinstance(name, str) and name and name.isprintable()):
            raise TypeError(f"the name of an entry point must be printable text, but got {name!r}")
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise TypeError(f"expected a function or a module, and its example arguments, for {name!r}")
        function, args = pair[0], (pair[1],) if isinstance(pair[1], Tensor | np.ndarray) else pair[1]
        if not isinstance(args, tuple | list):
            raise TypeError(f"the example arguments of {name!r} must be a tuple, but got {type(args).__name__}")
        examples: list[tuple[str, Any]] = []
        trees = tuple(flatten(arg, path, examples) for arg, path in named_arguments(function, args))
        inputs = [
            (path, tensor(x.numpy(force=True), requires_grad=x.requires_grad) if isinstance(x, Tensor) else tensor(x))
            for path, x in examples
        ]
        copies = iter(copy for _, copy in inputs)
        return Source(name, function, Tree("tuple", trees), inputs, [with_tensors(arg, copies) for arg in args])


class Call:
    """A trace of an entry point. `undo` is given what takes back the optimizer state that tracing creates."""

    def __init__(self, source: Source, undo: contextlib.ExitStack) -> None:
        self.source, self.trace = source, Trace()
        undo.callback(self.trace.uninstall)
        args = source.examples
        result, self.changes, _ = self.trace.run(source.function, named_arguments(source.function, args), {})
        returned: list[tuple[str, Any]] = []
        self.result = flatten(result, "output", returned)
        self.outputs = [(path, self.read(self._tensor(item, path))) for path, item in returned]
        self.arguments = {id(given): number for number, (_, given) in enumerate(source.inputs)}

    def _tensor(self, item: Any, path: str) -> Tensor:
        if not isinstance(item, Tensor):
            raise TypeError(f"{path} is NumPy's {type(item).__name__}, which cannot change from call to call")
        return item

    def inside(self, tensor: Tensor) -> Any:
        """Return the inside that a tensor has as the call ends."""
        return tensor._impl if tensor._impl.trace is self.trace else self.trace.shadow(tensor)

    def read(self, tensor: Tensor) -> Value:
        """Return the elements that a tensor has as the call ends."""
        impl = self.inside(tensor)
        value: Value = impl.storage.read(impl.layout)
        return value
