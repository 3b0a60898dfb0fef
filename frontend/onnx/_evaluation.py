"""Runs a graph through the front-end, eagerly or in a trace.

A value is a tensor, or an array if its elements are known: a constant, a shape, or whatever follows from those. A node
that reads only arrays is evaluated at once even in a trace, so shape arithmetic leaves nothing behind. What follows
from symbolic sizes is a `SizeArray` for as long as `_shape_arithmetic` has rules for it. After that it becomes a tensor
or, if it has yet to decide a shape, its sizes are fixed.

As in ONNX Runtime on a CPU, a narrow float stays float32 from node to node, and is rounded where it leaves its type.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradkiln._core.modes import CompileError, modes, switched
from gradkiln._core.tensors import array_of, read, shape_of, wrap
from gradkiln._ops.autocast import warn_of_fixed_dtypes, without_autocast
from gradkiln._ops.creation import full, tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import F32, Array, DType, TensorType, dtype_of
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._graph import Body, Graph, Node, Use
from gradkiln.onnx._operators import OPERATORS, RANDOM
from gradkiln.onnx._operators.record import Unrounded
from gradkiln.onnx._shape_arithmetic import symbolic_results
from gradkiln.onnx._size_arrays import SizeArray, numbers_of
from gradkiln.runtime.storage import CPU

Value = Tensor | Array | SizeArray | Unrounded


def _type_of(value: Value) -> TensorType:
    if isinstance(value, Unrounded):
        return TensorType(value.dtype, shape_of(value.tensor))
    if isinstance(value, Tensor):
        return TensorType(value.dtype, shape_of(value))
    return TensorType(value.dtype if isinstance(value, SizeArray) else dtype_of(value.dtype), value.shape)


def _as_tensor(value: Value) -> Tensor:
    if isinstance(value, SizeArray):
        return value.tensor()
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, Tensor) else value.tensor.to(value.dtype)
    # An axis that is only broadcast is stored once.
    once = value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]
    if once.size == 1:
        return full((), once.item(), dtype=dtype_of(value.dtype)).expand(value.shape)
    return tensor(once).expand(value.shape)


@contextlib.contextmanager
def _within(node: Node) -> Iterator[None]:
    """Name the node in errors, and in the locations of its ops."""
    if locator := modes.locator:
        outer = locator.module
        locator.module = ".".join([outer, *re.findall(r"[^/.]+", node.name)])
    try:
        yield
    except CompileError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError) as error:
        kind = type(error) if isinstance(error, RuntimeError | IndexError) else RuntimeError
        raise kind(f"{node}: {error}") from error
    finally:
        if locator:
            locator.module = outer


def _input(name: str, use: Use, values: Mapping[str, Value]) -> Value | TensorType | None:
    if not name:
        return None
    return _type_of(values[name]) if use is Use.TYPE else values[name]


def _common_dtype(node: Node, values: Mapping[str, Value]) -> DType:
    """Return the type of the inputs that must have the same one."""
    names = (node.inputs[place] for place in node.same_type_inputs if node.uses[place] is not Use.TYPE)
    dtype, *others = {_type_of(values[name]).dtype for name in names if name} or {F32}
    if others:
        raise RuntimeError(f"{node} needs inputs of one type, but has {dtype.name} and {others[0].name}")
    return dtype


class _Interpreter:
    """One run of a graph. `could_be_known` names the inputs that decide a shape but were given as tensors."""

    def __init__(self, body: Body, could_be_known: Sequence[str]) -> None:
        self.body = body
        self.could_be_known = could_be_known
        # A constant that several nodes read is one tensor, so that the work on it can be shared.
        self.tensors: dict[str, tuple[Array | SizeArray, Tensor]] = {}

    @functools.cached_property
    def deciding(self) -> set[str]:
        """The values whose elements decide a shape or a branch."""
        return self.body.deciding(set())

    def known(self, node: Node, name: str, value: Value) -> Array | SizeArray:
        """Return the elements of a value, which a trace refuses unless they follow from constants and sizes."""
        if isinstance(value, np.ndarray | SizeArray):
            return value
        inputs = ", ".join(map(repr, self.could_be_known))
        advice = (
            f"give {inputs} as NumPy arrays or lists, for which it is then compiled" if inputs else "run it eagerly"
        )
        return array_of(_as_tensor(value), f"{node} lets {name!r} decide a shape or a branch. That", advice)

    def tensor(self, name: str, value: Value) -> Tensor:
        if not isinstance(value, np.ndarray | SizeArray):
            return _as_tensor(value)
        if name not in self.tensors or self.tensors[name][0] is not value:
            self.tensors[name] = value, _as_tensor(value)
        return self.tensors[name][1]

    def argument(self, node: Node, place: int, value: Value | TensorType | None, *, folds: bool) -> Any:
        """Convert an input to what the translation takes. `folds` says that the node is being constant-folded."""
        name, use = node.inputs[place], node.uses[place]
        if value is None or isinstance(value, TensorType):
            return value
        if use.decides:
            array = self.known(node, name, value)
            if use is Use.INTS:
                return [int(x) if isinstance(x, float | bool) else x for x in numbers_of(array)]
            return array.fixed() if use is Use.KNOWN and isinstance(array, SizeArray) else array
        if isinstance(value, np.ndarray) and (use is Use.TABLE or (use is Use.EITHER and value.size == 1)):
            return value
        if folds:
            return _as_tensor(value)
        if place not in node.same_type_inputs or use is Use.STORED:
            return self.tensor(name, value)
        return value.tensor if isinstance(value, Unrounded) else widened(self.tensor(name, value))

    def apply(self, node: Node, values: MutableMapping[str, Value]) -> Sequence[Value]:
        given = [_input(name, use, values) for name, use in zip(node.inputs, node.uses, strict=True)]
        dtype = _common_dtype(node, values)
        if SizeArray in map(type, given) and not any(isinstance(value, Tensor | Unrounded) for value in given):
            decides = not self.deciding.isdisjoint(node.outputs)
            with _within(node):
                results = symbolic_results(node, given, decides, lambda arrays: self.translated(node, arrays, dtype))
            if results is not None:
                return results
            if decides:
                given = [value.fixed() if isinstance(value, SizeArray) else value for value in given]
        with _within(node):
            translated = self.translated(node, given, dtype)
        return self.run(translated[0], ChainMap({}, values)) if isinstance(translated[0], Body) else translated

    def folds(self, node: Node, given: Sequence[Value | TensorType | None]) -> bool:
        """Whether to evaluate a node at once. A quantised weight stays narrow, unless it decides a shape."""
        elements = [value for value in given if value is not None and not isinstance(value, TensorType)]
        if node.op in RANDOM or not elements or not all(isinstance(value, np.ndarray) for value in elements):
            return False
        stored = (x for x, use in zip(given, node.uses, strict=True) if use is Use.STORED and isinstance(x, np.ndarray))
        return all(x.size <= 1 for x in stored) or not self.deciding.isdisjoint(node.outputs)

    def translated(self, node: Node, given: Sequence[Value | TensorType | None], dtype: DType) -> list[Any]:
        """Return what a node's translation gives: its results, or the branch to take. `dtype` is that of its inputs."""
        folds = self.folds(node, given)
        mode = switched(trace=None, nans=None, device=CPU) if folds else contextlib.nullcontext()
        with mode:
            args = [self.argument(node, place, value, folds=folds) for place, value in enumerate(given)]
            result = OPERATORS[node.op].translate(*args, **node.attributes)
            if isinstance(result, Body):
                return [result]
            is_several = isinstance(result, tuple | list) and not isinstance(result, Unrounded)
            results = list(result[: len(node.outputs)]) if is_several else [result]
            if folds:
                return [_as_tensor(x).numpy() if isinstance(x, Tensor | Unrounded) else x for x in results]
        is_wide = [
            dtype.is_narrow and place in node.same_type_outputs and isinstance(x, Tensor)
            for place, x in enumerate(results)
        ]
        if node.inputs and results[0] is args[0] and isinstance(given[0], Unrounded):
            # A cast to the same type changes nothing.
            results[0], is_wide[0] = given[0], False
        return [Unrounded(widened(x), dtype) if wide else x for x, wide in zip(results, is_wide, strict=True)]

    def run(self, body: Body, values: MutableMapping[str, Value]) -> list[Value]:
        values.update(body.constants)
        last_reader = {name: node for node in body.nodes for name, _ in node.reads()}
        temporaries = {name for node in body.nodes for name in node.outputs} - set(body.outputs)
        for node in body.nodes:
            results = self.apply(node, values)
            if any(node.outputs[len(results) :]):
                raise RuntimeError(f"{node} has {len(node.outputs)} outputs, but gives only {len(results)}")
            values.update(zip(node.outputs, results, strict=False))
            for name in temporaries.intersection(node.inputs) - {""}:
                if last_reader[name] is node:
                    del values[name]
        return [values[name] for name in body.outputs]


def _output(x: Tensor) -> Tensor:
    """Whether a tensor is contiguous, or a view, may depend on its sizes. A copy asks neither, and fuses away."""
    return wrap(read(x)) if is_symbolic(shape_of(x)) else x.contiguous()


def evaluate(graph: Graph, values: dict[str, Value]) -> list[Tensor]:
    """Return the outputs for the given inputs and weights. Constants go to the device on which those lie."""
    devices = {str(x.device) for x in values.values() if isinstance(x, Tensor)}
    interpreter = _Interpreter(graph.body, sorted(name for name in graph.deciding if isinstance(values[name], Tensor)))
    warn_of_fixed_dtypes("an ONNX model")
    with switched(device=min(devices - {CPU}, default=CPU)), without_autocast():
        outputs = interpreter.run(graph.body, values)
        return [_output(_as_tensor(x)) for x in outputs]
