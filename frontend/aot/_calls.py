"""Traces one entry point."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import CompileError, modes
from gradkiln._core.modules import named_arguments
from gradkiln._core.tensors import new_tensor
from gradkiln._ops.creation import tensor, zeros_like
from gradkiln._tensor import Tensor
from gradkiln.aot._trees import flatten, with_tensors
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.runtime.artifact.manifest import Tree


class Source(NamedTuple):
    """What is exported under a name. The `inputs` are contiguous copies of the examples, apart from all else."""

    name: str
    function: Callable[..., Any]
    arguments: Tree
    inputs: list[tuple[str, Tensor]]
    examples: list[Any]
    originals: list[Any]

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
        twins = [with_tensors(arg, copies) for arg in args]
        return Source(name, function, Tree("tuple", trees), inputs, twins, [x for _, x in examples])


class Call:
    """A trace of an entry point. `undo` is given what takes back the optimizer state that tracing creates."""

    def __init__(self, source: Source, undo: contextlib.ExitStack) -> None:
        self.source, self.trace = source, WatchedTrace()
        undo.callback(self.trace.uninstall)
        result = self.trace.run(source.function, source.examples, {})
        self.changes = self.trace.changes
        if self.trace.placement or any(getattr(x, "is_cuda", False) for x in source.originals):
            self.refuse("it uses CUDA tensors; export it from the CPU, with a target such as 'sm_80'")
        if lapse := self.trace.state.lapse:
            self.trace.state.doubt(lapse)
        returned: list[tuple[str, Any]] = []
        self.result = flatten(result, "output", returned)
        self.outputs = [(path, self.trace.read(self._tensor(item, path))) for path, item in returned]
        self.arguments = {id(given): number for number, (_, given) in enumerate(source.inputs)}
        if self.trace.final_grad_mode != modes.grad_enabled:
            self.refuse("it leaves the grad mode changed; switch that in a `with` block")
        for recall in (recall for recall in self.trace.state.recalls if not recall.is_state):
            self.refuse(f"the cached function {recall.path} is given an argument, and would keep the example's result")
        self._check_arguments()

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` for this entry point."""
        raise CompileError(f"cannot export {self.source.name!r}: {problem}")

    def _check_arguments(self) -> None:
        """An argument will be bare elements, which belong to no state."""
        shadows = self.trace.shadows
        state = [shadow.tensor for key, shadow in shadows.items() if key not in self.arguments]
        for (path, copy), original in zip(self.source.inputs, self.source.originals, strict=True):
            elements = original.numpy(force=True) if isinstance(original, Tensor) else original
            if twin := next(([t] for t in state if np.shares_memory(elements, t.numpy(force=True))), None):
                problem = f"the example for {path} shares memory with the state {self.trace.path(twin[0])}"
                self.refuse(f"{problem}; use it as state without passing it, or pass a clone()")
            if (shadow := shadows.get(id(copy))) is None:
                continue
            if shadow.impl.storage is not shadow.window or shadow.has_moved:
                self.refuse(f"the argument {path} is given other memory or another shape; write to it with copy_()")
            had_grad = shadow.reads_grad and getattr(original, "grad", None) is not None
            if had_grad or isinstance(shadow.impl.grad, Tensor):
                advice = f"differentiate {path}.detach().requires_grad_(), and return the gradient"
                self.refuse(f"the argument {path} cannot have a .grad in an artifact; {advice}")

    def _tensor(self, item: Any, path: str) -> Tensor:
        if not isinstance(item, Tensor):
            raise TypeError(f"{path} is NumPy's {type(item).__name__}, which cannot change from call to call")
        return item

    def zeros(self, like: Tensor) -> Tensor:
        """Return zeros as if the call had made them."""
        (value,) = self.trace.emit(OPS["zero_init"], (), {"type": like._impl.type})
        return new_tensor(TensorImpl.new_base(self.trace.storage(value), dense(value.type.shape), self.trace))


def _only_added_to(calls: Sequence[Call]) -> list[Tensor]:
    """Return the tensors whose `.grad` is None, and for which zeros would do as well."""
    shadows = [s for call in calls for key, s in call.trace.shadows.items() if key not in call.arguments]
    seen = {id(s.tensor) for s in shadows if s.looks_at_grad}
    return [s.tensor for s in shadows if s.reads_grad and s.tensor.grad is None and id(s.tensor) not in seen]


def trace_all(sources: Sequence[Source], undo: contextlib.ExitStack) -> list[Call]:
    """Trace entry points on one state, which has whatever their first calls would create, until `undo` closes."""
    calls = [Call(source, undo) for source in sources]
    for owner in (summed := _only_added_to(calls)):
        undo.callback(setattr, owner, "grad", None)
        owner.grad = zeros_like(owner)
    is_stale = summed or any(call.trace.installed for call in calls[1:])
    return [Call(source, undo) for source in sources] if is_stale else calls
