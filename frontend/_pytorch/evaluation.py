"""Runs a graph through the front-end, eagerly or in a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._core.modes import modes, switched
from gradkiln._core.tensors import impl_of
from gradkiln._ops.autocast import without_autocast
from gradkiln._pytorch.arranging import arranged, lies_as
from gradkiln._pytorch.bindings import Bindings
from gradkiln._pytorch.control import CONTROL_FLOW, predicate
from gradkiln._pytorch.graph import Formula, Gradient, Graph, Node, Symbol, Value
from gradkiln._pytorch.operators import OPERATORS
from gradkiln._tensor import Tensor
from gradkiln.autograd import Function
from gradkiln.ir.graph import described

# The op that gives the results of a decomposition PyTorch's own gradient. It takes a `Gradient`, the list of the
# original op's tensors, and the list of those results.
DIFFERENTIATED = "gradkiln.differentiated"
# PyTorch 2.9 infers the input's narrow dtype for the gradients of float32 parameters, and widens them afterwards.
_CAST_TO_INFERRED = ("native_layer_norm_backward",)


class Decomposed(Function):
    """An op whose results are already there, and whose gradient is a graph for each input."""

    @staticmethod
    def forward(ctx: Any, gradient: Gradient, numbers: Bindings, results: list[Any], *inputs: Tensor) -> Any:
        """Return the results."""
        ctx.gradient, ctx.numbers, ctx.enabled = gradient, numbers, ctx.needs_input_grad[3:]
        ctx.save_for_backward(*inputs, *results)
        ctx.mark_non_differentiable(*(x for place, x in enumerate(results) if place not in gradient.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Run the graph of each gradient that is needed."""
        if ctx.gradient.is_final and modes.grad_enabled:
            raise NotImplementedError(f"the gradient of {ctx.gradient.op} is not supported with create_graph=True")
        given, found = [*ctx.saved_tensors, *(grads[place] for place in ctx.gradient.differentiable)], []
        for graph, is_needed in zip(ctx.gradient.by_input, ctx.enabled, strict=True):
            if is_needed and isinstance(graph, str):
                raise NotImplementedError(f"the gradient of {ctx.gradient.op} is not supported: {graph}")
            found.append(_Interpreter(graph, ctx.numbers).run(given)[0] if is_needed and graph else None)
        return None, None, None, *found


class _Interpreter:
    """One run of a graph."""

    def __init__(self, graph: Graph, outer: Bindings | None = None) -> None:
        self.graph = graph
        self.tensors: dict[Value, Any] = {}
        self.numbers = Bindings(outer)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        # The graph's dtypes are fixed, so autocast must not change them, here or in a gradient.
        with without_autocast():
            return self._run(inputs)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        self.numbers.bind_inputs(self.graph, inputs)
        for declared, given in zip(self.graph.inputs, inputs, strict=True):
            if type(declared) is Value:
                self.tensors[declared] = self.input(declared, given)
        locator, last_readers = modes.locator, self.graph.last_readers
        outer = locator.source if locator else None
        try:
            for node in self.graph.nodes:
                if locator:
                    locator.source, locator.source_op = node.location or outer, node.origin or node.op
                self.step(node)
                for operand in node.operands:
                    if last_readers[operand] is node:
                        self.tensors.pop(operand, None)
        finally:
            if locator:
                locator.source, locator.source_op = outer, ""
        return [self.argument(output) for output in self.graph.outputs]

    def input(self, declared: Value, given: Tensor) -> Tensor:
        arrangement = self.graph.arrangements.get(declared)
        if arrangement is None or lies_as(given, arrangement.order, self.strides(declared)):
            return given
        if arrangement.is_written:
            raise RuntimeError(
                "the model writes to an input and addresses its memory by strides, so that input must have the "
                f"strides {self.strides(declared)} with which it was traced, but it has {list(given.stride())}"
            )
        return arranged(given, arrangement.order, self.strides(declared))

    def strides(self, declared: Value) -> list[Any]:
        """Return a value's strides, where the order of its axes does not say them."""
        has_order = self.graph.arrangements[declared].order is not None
        return [] if has_order else [self.argument(stride) for stride in declared.strides]

    def argument(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Value:
            return self.tensors[argument]
        if kind is list:
            return [self.argument(item) for item in argument]
        return self.numbers.value(argument) if kind is Symbol or kind is Formula else argument

    def step(self, node: Node) -> None:
        """Run a node in its grad mode, and name it in any error."""
        try:
            if node.grad_enabled is None:
                self.apply(node)
            else:
                with switched(grad_enabled=node.grad_enabled and not modes.inference):
                    self.apply(node)
        except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError) as error:
            # A report of a NaN already says where it is.
            if not isinstance(error, FloatingPointError) and len(error.args) == 1:
                error.args = (f"{described(node.origin or node.op, node.location)}: {error}",)
            raise

    def apply(self, node: Node) -> None:
        first = [predicate(node.args[0], self.argument)] if node.op == "cond" else []
        if node.op == "_assert_scalar":
            first = [self.numbers.asserted(*node.args)]
        args = [*first, *map(self.argument, node.args[len(first) :])]
        if node.op == DIFFERENTIATED:
            gradient, inputs, results = args
            returned = Decomposed.apply(gradient, self.numbers, results, *inputs)
        elif node.op in CONTROL_FLOW:
            returned = CONTROL_FLOW[node.op](lambda body, given: _Interpreter(body, self.numbers).run(given), *args)
        else:
            kwargs = {name: self.argument(argument) for name, argument in node.kwargs.items()}
            returned = OPERATORS[node.op].translate(*args, **kwargs)
        if not node.results:
            return
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(node.results):
            raise RuntimeError(f"it has {len(results)} results at these sizes, but was traced with {len(node.results)}")
        for declared, result in zip(node.results, results, strict=True):
            if not isinstance(declared, Value):
                if declared is not None and not self.numbers.match(declared, result):
                    raise RuntimeError(f"it gave {result}, where the model asserts {self.argument(declared)}")
            elif declared in self.graph.last_readers:
                result = result.to(declared.dtype) if node.op in _CAST_TO_INFERRED else result
                self.numbers.check_result(declared, result)
                self.tensors[declared] = self.placed(node, declared, result)
            elif result is not None and any(type(size) is not int for size in declared.shape):
                # Its sizes may be used, though its elements are not.
                self.numbers.check_result(declared, result)

    def placed(self, node: Node, declared: Value, result: Tensor) -> Tensor:
        """Return a result with memory of its own if PyTorch's has, and laid out as that is if this can be seen."""
        arrangement = self.graph.arrangements.get(declared)
        if arrangement is None and not node.is_fresh:
            return result
        storage = impl_of(result).storage
        is_shared = any(impl_of(self.tensors[operand]).storage is storage for operand in node.operands)
        if is_shared and not node.is_fresh:
            return result
        if arrangement is None:
            return result.clone() if is_shared else result
        strides = self.strides(declared)
        if not is_shared and lies_as(result, arrangement.order, strides):
            return result
        return arranged(result, arrangement.order, strides)


def evaluate(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Return the graph's outputs for some tensors and numbers, one for each of its inputs."""
    return _Interpreter(graph).run(inputs)
