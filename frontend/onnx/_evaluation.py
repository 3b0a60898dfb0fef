"""Runs a graph through the front-end, eagerly or in a trace.

A value is a tensor, or an array if its elements are known: a constant, a shape, or whatever follows from those. A node
that reads only arrays is evaluated at once even in a trace, so shape arithmetic leaves nothing behind. What follows
from symbolic sizes is a `SizeArray` for as long as `_shape_arithmetic` has rules for it. After that it becomes a tensor
or, if it has yet to decide a shape, its sizes are fixed. A tensor that decides a shape gives sizes from data.

As in ONNX Runtime on a CPU, a narrow float stays float32 from node to node, and is rounded where it leaves its type.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradkiln._core.modes import CompileError, modes, switched
from gradkiln._core.pytree import tree_map
from gradkiln._core.tensors import array_of, read, shape_of, wrap
from gradkiln._ops.autocast import warn_of_fixed_dtypes, without_autocast
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import is_from_data, is_symbolic, provable
from gradkiln.ir.types import F32, I32, I64, MAX_RANK, Array, DType, TensorType
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._deciding import DECISIONS, NUMBERS, deciding_values
from gradkiln.onnx._graph import Body, Graph, Node, Use
from gradkiln.onnx._operators import OPERATORS, RANDOM
from gradkiln.onnx._operators.record import Unrounded
from gradkiln.onnx._shape_arithmetic import symbolic_results
from gradkiln.onnx._size_arrays import SizeArray, numbers_of
from gradkiln.onnx._values import TensorSequence, Value, as_tensor, as_tree, from_tree, sizes_from, type_of
from gradkiln.runtime.storage import CPU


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
    return type_of(values[name]) if use is Use.TYPE else values[name]


def _common_dtype(node: Node, values: Mapping[str, Value]) -> DType:
    """Return the type of the inputs that must have the same one."""
    names = (node.inputs[place] for place in node.same_type_inputs if node.uses[place] not in (Use.TYPE, Use.VALUE))
    dtype, *others = {type_of(values[name]).dtype for name in names if name} or {F32}
    if others:
        raise RuntimeError(f"{node} needs inputs of one type, but has {dtype.name} and {others[0].name}")
    return dtype


def _folded(value: Value) -> Value:
    if isinstance(value, TensorSequence):
        return TensorSequence(tuple(map(_folded, value.elements())))
    return as_tensor(value).numpy() if isinstance(value, Tensor | Unrounded) else value


def _may_be_sizes(value: Value | TensorType) -> bool:
    """Whether a value is a traced tensor whose elements could each be a size from data."""
    if not (modes.trace and isinstance(value, Tensor)) or value.dtype not in (I32, I64):
        return False
    return provable(type_of(value).numel <= 2 * MAX_RANK)


class _Run:
    """One run of a model, in which `tensors` name the inputs and the weights that are data."""

    def __init__(self, graph: Graph, tensors: Collection[str]) -> None:
        self._graph, self._tensors = graph, tensors
        inputs = ", ".join(map(repr, sorted(graph.deciding.intersection(tensors))))
        self.advice = (
            f"give {inputs} as NumPy arrays or lists, for which it is then compiled" if inputs else "run it eagerly"
        )

    @functools.cached_property
    def deciding(self) -> set[str]:
        """The values whose elements decide a shape or a branch."""
        return deciding_values(self._graph.body, self._tensors, DECISIONS)


class _Subgraph:
    """Implements `Subgraph`."""

    def __init__(self, graph: Body, outer: _Interpreter) -> None:
        self.graph, self.advice, self._outer = graph, outer.run.advice, outer

    def __call__(self, *inputs: Value) -> list[Value]:
        outer = self._outer
        values = ChainMap(dict(zip(self.graph.inputs, inputs, strict=True)), outer.values)
        return _Interpreter(outer.run, values, outer.tensors.new_child()).outputs_of(self.graph)

    def decides(self, place: int) -> bool:
        return self.graph.inputs[place] in self._outer.run.deciding


class _Interpreter:
    """Runs one graph on the `values` that it can see.

    A constant that several nodes read is one of the `tensors`, so that the work on it can be shared.
    """

    def __init__(
        self, run: _Run, values: MutableMapping[str, Value], tensors: ChainMap[str, tuple[Array | SizeArray, Tensor]]
    ) -> None:
        self.run, self.values, self.tensors = run, values, tensors

    def known(self, node: Node, name: str, use: Use, value: Value) -> Array | SizeArray:
        """Return the elements of a value. Of data, a trace has only sizes."""
        if isinstance(value, np.ndarray | SizeArray):
            return value
        if use in (Use.INTS, Use.SIZES) and _may_be_sizes(value):
            return sizes_from(as_tensor(value), name)
        return array_of(as_tensor(value), f"{node} lets {name!r} decide a shape or a branch. That", self.run.advice)

    def tensor(self, name: str, value: Value) -> Tensor:
        if not isinstance(value, np.ndarray | SizeArray):
            return as_tensor(value)
        if name not in self.tensors or self.tensors[name][0] is not value:
            self.tensors[name] = value, as_tensor(value)
        return self.tensors[name][1]

    def argument(self, node: Node, place: int, value: Value | TensorType | None, *, folds: bool) -> Any:
        """Convert an input to what the translation takes. `folds` says that the node is being constant-folded."""
        name, use = node.inputs[place], node.uses[place]
        if not name or isinstance(value, TensorType) or use is Use.VALUE:
            return value
        if use in (Use.DECISION, Use.SELECTION):
            is_known = isinstance(value, np.ndarray) or (use is Use.DECISION and isinstance(value, SizeArray))
            return value if is_known else as_tensor(value)
        if use is Use.BOUNDS and _may_be_sizes(value):
            return list(as_tensor(value).long().flatten().unbind(0))
        if use in NUMBERS:
            array = self.known(node, name, use, value)
            if use not in (Use.KNOWN, Use.SIZES):
                return [int(x) if isinstance(x, float | bool) else x for x in numbers_of(array)]
            return array.fixed() if use is Use.KNOWN and isinstance(array, SizeArray) else array
        if isinstance(value, np.ndarray) and (use is Use.TABLE or (use is Use.EITHER and value.size == 1)):
            return value
        if folds:
            return as_tensor(value)
        if place not in node.same_type_inputs or use is Use.STORED:
            return self.tensor(name, value)
        return value.tensor if isinstance(value, Unrounded) else widened(self.tensor(name, value))

    def apply(self, node: Node) -> Sequence[Value]:
        given = [_input(name, use, self.values) for name, use in zip(node.inputs, node.uses, strict=True)]
        dtype = _common_dtype(node, self.values)
        with _within(node):
            if node.op == "Concat" and any(map(_may_be_sizes, given)) and node.outputs[0] in self.run.deciding:
                # The other parts of a shape stay what they are, which may be -1.
                pairs = zip(node.inputs, given, strict=True)
                given = [sizes_from(x, name) if isinstance(x, Tensor) and _may_be_sizes(x) else x for name, x in pairs]
            if SizeArray in map(type, given) and not any(isinstance(value, Tensor | Unrounded) for value in given):
                decides = not node.branches and not self.run.deciding.isdisjoint(node.outputs)
                results = symbolic_results(node, given, decides, lambda arrays: self.translated(node, arrays, dtype))
                if results is not None:
                    return results
                if decides and Use.VALUE not in node.uses:
                    given = [
                        x.fixed() if isinstance(x, SizeArray) and not is_from_data(x.elements) else x for x in given
                    ]
            return self.translated(node, given, dtype)

    def folds(self, node: Node, given: Sequence[Value | TensorType | None]) -> bool:
        """Whether to evaluate a node at once. A quantised weight stays narrow, unless it decides a shape."""
        elements = [value for value in given if value is not None and not isinstance(value, TensorType)]
        if not elements or not all(isinstance(value, np.ndarray) for value in elements):
            return False
        if node.op in RANDOM or node.branches:
            return False
        stored = (x for x, use in zip(given, node.uses, strict=True) if use is Use.STORED and isinstance(x, np.ndarray))
        return all(x.size <= 1 for x in stored) or not self.run.deciding.isdisjoint(node.outputs)

    def translated(self, node: Node, given: Sequence[Value | TensorType | None], dtype: DType) -> list[Any]:
        """Return the results of a node's translation. `dtype` is that of its inputs."""
        folds = self.folds(node, given)
        mode = switched(trace=None, nans=None, device=CPU) if folds else contextlib.nullcontext()
        with mode:
            args = [self.argument(node, place, value, folds=folds) for place, value in enumerate(given)]
            attributes = {key: _Subgraph(x, self) if isinstance(x, Body) else x for key, x in node.attributes.items()}
            result = OPERATORS[node.op].translate(*args, **attributes)
            is_several = isinstance(result, tuple | list) and not isinstance(result, Unrounded)
            results = list(result[: len(node.outputs)]) if is_several else [result]
            if folds:
                return list(map(_folded, results))
        is_wide = [
            dtype.is_narrow and place in node.same_type_outputs and isinstance(x, Tensor)
            for place, x in enumerate(results)
        ]
        if node.inputs and results[0] is args[0] and isinstance(given[0], Unrounded):
            # A cast to the same type changes nothing.
            results[0], is_wide[0] = given[0], False
        return [Unrounded(widened(x), dtype) if wide else x for x, wide in zip(results, is_wide, strict=True)]

    def outputs_of(self, body: Body) -> list[Value]:
        values = self.values
        values.update(body.constants)
        last_reader = {name: node for node in body.nodes for name, _ in node.reads()}
        temporaries = {name for node in body.nodes for name in node.outputs} - set(body.outputs)
        for node in body.nodes:
            results = self.apply(node)
            if any(node.outputs[len(results) :]):
                raise RuntimeError(f"{node} has {len(node.outputs)} outputs, but gives only {len(results)}")
            values.update(zip(node.outputs, results, strict=False))
            for name in temporaries.intersection(node.inputs) - {""}:
                if last_reader[name] is node:
                    del values[name]
        return [values[name] for name in body.outputs]


def _output(x: Tensor | None) -> Tensor | None:
    """Whether a tensor is contiguous, or a view, may depend on its sizes. A copy asks neither, and fuses away."""
    if x is None:
        return None
    return wrap(read(x)) if is_symbolic(shape_of(x)) else x.contiguous()


def evaluate(graph: Graph, given: Mapping[str, Any]) -> list[Any]:
    """Return the outputs for the given inputs and weights. Constants go to the device on which those lie.

    A sequence is a list, and an empty optional is None.
    """
    leaves = (x for value in given.values() for x in (value if isinstance(value, list) else [value]))
    devices = {str(x.device) for x in leaves if isinstance(x, Tensor)}
    run = _Run(graph, [name for name, x in given.items() if not isinstance(x, np.ndarray)])
    values = {name: from_tree(x) for name, x in given.items()}
    warn_of_fixed_dtypes("an ONNX model")
    with switched(device=min(devices - {CPU}, default=CPU)), without_autocast():
        outputs = map(as_tree, _Interpreter(run, values, ChainMap()).outputs_of(graph.body))
        return [tree_map(_output, x) for x in outputs]
