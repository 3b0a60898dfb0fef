"""Traces the entry points of an export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradkiln._capture.control.unrolling import unrolling_if_needed
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.recording.scalars import SymbolicScalar
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import CompileError, modes
from gradkiln._core.modules import named_arguments
from gradkiln._core.pytorch import is_pytorch
from gradkiln._core.pytree import tree_map
from gradkiln._core.tensors import new_tensor
from gradkiln._ops.creation import adopt, tensor, zeros_like
from gradkiln._tensor import Tensor
from gradkiln.aot._dynamic_shapes import VaryingInputs, VaryingInt, varying_axes
from gradkiln.aot._keywords import by_position
from gradkiln.aot._trees import flatten, with_tensors
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import I64, TensorType
from gradkiln.runtime import claims
from gradkiln.runtime.artifact.manifest import Tree
from gradkiln.runtime.footprints import GRAD


def _copied(example: Any) -> Tensor:
    if isinstance(example, Tensor):
        return tensor(example.numpy(force=True), requires_grad=example.requires_grad)
    return tensor(example)


def _is_varying_int(obj: Any) -> bool:
    return type(obj) is VaryingInt


def _is_symbolic_scalar(obj: Any) -> bool:
    return type(obj) is SymbolicScalar


class EntrySpec(NamedTuple):
    """An entry point as the user asked for it: a name, a function, example arguments and the sizes that vary."""

    name: str
    function: Callable[..., Any]
    # The nesting of the arguments.
    arguments: Tree
    # A contiguous copy of each example tensor, which aliases nothing, or a `VaryingInt`, with its path.
    inputs: list[tuple[str, Any]]
    # The arguments to trace with, which hold those copies.
    examples: list[Any]
    # What the user gave for each of the inputs.
    originals: list[Any]
    varying: VaryingInputs

    @staticmethod
    def of(name: object, given: object) -> EntrySpec:
        """Check what the user gave: a function, its example arguments, and perhaps their `dynamic_shapes`."""
        if not (isinstance(name, str) and name and name.isprintable()):
            raise TypeError(f"the name of an entry point must be printable text, but got {name!r}")
        if not (isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[0])):
            raise TypeError(f"expected a function or a module, and its example arguments, for {name!r}")
        function, args, dynamic_shapes = given[0], given[1], given[2] if len(given) == 3 else None
        if isinstance(args, Mapping):
            function, args, dynamic_shapes = by_position(function, args, dynamic_shapes)
        if isinstance(args, Tensor | np.ndarray) or is_pytorch(args):
            args = (args,)
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"the example arguments of {name!r} must be a tuple or a dict, but got {type(args).__name__}"
            )
        args = tree_map(adopt, args)
        named = named_arguments(function, args)
        tensors: list[tuple[str, Any]] = []
        # This refuses what cannot be an argument, before anything else walks through it.
        for arg, path in named:
            flatten(arg, path, tensors)
        args, axes = varying_axes(function, named, [x for _, x in tensors], dynamic_shapes)
        examples: list[tuple[str, Any]] = []
        trees = tuple(flatten(arg, path, examples, _is_varying_int) for arg, path in named_arguments(function, args))
        inputs = [(path, x if _is_varying_int(x) else _copied(x)) for path, x in examples]
        copies = iter(copy for _, copy in inputs if not _is_varying_int(copy))
        copied_args = [with_tensors(arg, copies) for arg in args]
        originals = [x for _, x in examples]
        return EntrySpec(
            name, function, Tree("tuple", trees), inputs, copied_args, originals, VaryingInputs(inputs, axes)
        )


class TracedCall:
    """A trace of an entry point. Closing `undo` removes the optimizer state that tracing has created."""

    def __init__(self, spec: EntrySpec, undo: contextlib.ExitStack) -> None:
        self.spec = spec
        result = unrolling_if_needed(lambda: self._record(undo))
        self.changes = self.trace.changes
        if self.trace.placement or any(getattr(x, "is_cuda", False) for x in spec.originals):
            self.refuse("it uses CUDA tensors; export it from the CPU, with a target such as 'sm_80'")
        if lapse := self.trace.state.lapse:
            self.trace.state.doubt(lapse)
        returned: list[tuple[str, Any]] = []
        self.result = flatten(result, "output", returned, _is_symbolic_scalar)
        with self.trace.sizes.scope:
            self.outputs = [(path, self._output(item, path)) for path, item in returned]
        # The position of each argument tensor, by its `id`. Every other tensor from outside is state.
        self.arguments = {id(given): number for number, (_, given) in enumerate(spec.inputs)}
        if self.trace.final_grad_mode != modes.grad_enabled:
            self.refuse("it leaves the grad mode changed; switch that in a `with` block")
        for recall in self.trace.state.recalls:
            if not recall.is_state:
                problem = f"the cached function {recall.path} is given an argument"
                self.refuse(f"{problem}, and would keep the example's result")
        with self.trace.sizes.scope:
            self._check_arguments()

    def _record(self, undo: contextlib.ExitStack) -> Any:
        """Make the trace, and return the call's result. One that fails leaves no state behind."""
        self.trace = WatchedTrace()
        self.trace.scalars.has_python = False
        with contextlib.ExitStack() as created:
            created.callback(self.trace.uninstall)
            # The shape of each input, in the symbols as they were declared.
            self.shapes = self.spec.varying.declare(self.trace.sizes.scope)
            result = self.trace.run(self.spec.function, self._symbolic_arguments(), {})
            undo.push(created.pop_all())
        return result

    def _symbolic_arguments(self) -> list[Any]:
        """Give the example tensors their symbolic shapes, and put symbolic scalars for the integers that vary."""
        numbers = {}
        for (_, example), shape in zip(self.spec.inputs, self.shapes, strict=True):
            if _is_varying_int(example):
                (numbers[id(example)],) = self.trace.scalars.for_user(shape)
            elif shape != example.shape:
                self.trace.sizes.expect(example, shape)
        return [tree_map(lambda leaf: numbers.get(id(leaf), leaf), arg) for arg in self.spec.examples]

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` for this entry point."""
        raise CompileError(f"cannot export {self.spec.name!r}: {problem}")

    def state_shadows(self) -> dict[int, Shadow]:
        """Return the trace's stand-in for each tensor of the state that the call touched, by the tensor's `id`."""
        return {key: shadow for key, shadow in self.trace.shadows.items() if key not in self.arguments}

    def _check_arguments(self) -> None:
        """Refuse what an artifact cannot do with an argument, which is a bare buffer that aliases no state."""
        state = [shadow.tensor for shadow in self.state_shadows().values()]
        for (path, copy), original in zip(self.spec.inputs, self.spec.originals, strict=True):
            if _is_varying_int(original):
                continue
            elements = original.numpy(force=True) if isinstance(original, Tensor) else original
            for other in state:
                if np.shares_memory(elements, other.numpy(force=True)):
                    problem = f"the example for {path} shares memory with the state {self.trace.path(other)}"
                    self.refuse(f"{problem}; use it as state without passing it, or pass a clone()")
            shadow = self.trace.shadows.get(id(copy))
            if shadow is None:
                continue
            if shadow.impl.storage is not shadow.window or shadow.has_moved:
                self.refuse(f"the argument {path} is given other memory or another shape; write to it with copy_()")
            had_grad = shadow.reads_grad and getattr(original, "grad", None) is not None
            if had_grad or isinstance(shadow.impl.grad, Tensor):
                advice = f"differentiate {path}.detach().requires_grad_(), and return the gradient"
                self.refuse(f"the argument {path} cannot have a .grad in an artifact; {advice}")

    def _output(self, item: Any, path: str) -> Value:
        if _is_symbolic_scalar(item):
            if (size := self.trace.scalars.size_of(item)) is None:
                raise TypeError(f"{path} is a number that changes from call to call, and no size; return a tensor")
            return self.trace.emit(OPS["full_symbolic"], (), {"type": TensorType(I64, ()), "value": size})[0]
        if not isinstance(item, Tensor):
            raise TypeError(f"{path} is NumPy's {type(item).__name__}, which cannot change from call to call")
        return self.trace.read(item)

    def zeros(self, like: Tensor) -> Tensor:
        """Return zeros as if the call had made them."""
        (value,) = self.trace.emit(OPS["zero_init"], (), {"type": like._impl.type})
        return new_tensor(TensorImpl.new_base(self.trace.storage(value), dense(value.type.shape), self.trace))


def _accumulating_grads(calls: Sequence[TracedCall]) -> list[Tensor]:
    """Return the tensors whose `.grad` is None and is only ever added to, so that zeros would do as well."""
    shadows = [shadow for call in calls for shadow in call.state_shadows().values()]
    inspected = {id(s.tensor) for s in shadows if s.looks_at_grad}
    return [s.tensor for s in shadows if s.reads_grad and s.tensor.grad is None and id(s.tensor) not in inspected]


def trace_all(specs: Sequence[EntrySpec], undo: contextlib.ExitStack) -> list[TracedCall]:
    """Trace entry points against one state, which until `undo` closes has all that their first calls would create."""
    calls = [TracedCall(spec, undo) for spec in specs]
    accumulating = _accumulating_grads(calls)
    for owner in accumulating:
        claims.write(id(owner), GRAD)
        undo.callback(setattr, owner, "grad", None)
        owner.grad = zeros_like(owner)
    # A trace that came before some of the state existed must be made again.
    if accumulating or any(call.trace.installed for call in calls[1:]):
        return [TracedCall(spec, undo) for spec in specs]
    return calls
