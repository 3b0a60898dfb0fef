"""Turns calls of PyTorch's ops into nodes of the table's ops, by expanding each until it is among them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradkiln._pytorch.evaluation import DIFFERENTIATED
from gradkiln._pytorch.formulas import difference, follows, solved, sources, symbols_in
from gradkiln._pytorch.graph import Formula, Gradient, Graph, Node, Number, Symbol, Value, leaves, values_in
from gradkiln._pytorch.operators import OPERATORS
from gradkiln._pytorch.reading.derivatives import derivative_of
from gradkiln._pytorch.reading.expansions import OWN, Expansion, expansions
from gradkiln._pytorch.reading.plain import TORCH_DTYPE, Converter, Lacking
from gradkiln._pytorch.reading.sandbox import Call, Recorder, Recording, Sandbox
from gradkiln._pytorch.reading.schemas import Schema, completed, has_kernel, schema_of
from gradkiln._pytorch.reading.sharing import Sharing
from gradkiln._pytorch.reading.twins import functional_twin, through_twin
from gradkiln.ir.graph import Location
from gradkiln.ir.types import BOOL, F32, U8, Array

_DEEPEST = 24
# These views read the same memory in another way, and are translated as copies.
_COPIED_VIEWS = ("view.dtype", "_neg_view")


class Context:
    """What the graphs of one reading have in common: their symbols, and the place where ops are expanded."""

    def __init__(self, *, for_dynamo: bool) -> None:
        self.for_dynamo = for_dynamo
        self.converter = Converter()

    @functools.cached_property
    def sandbox(self) -> Sandbox:
        """Many graphs need none."""
        return Sandbox(self.converter, guards_inference=self.for_dynamo)

    def unguarded(self, guards: Sequence[Any]) -> list[Any]:
        """Return those of some conditions on sizes that are not known to hold, and that Dynamo will not check."""
        remaining = []
        for guard in guards:
            declared = [self.converter.declarations.get(Symbol(symbol.name)) for symbol in guard.free_symbols]
            environment = next((x.environment for x in declared if x), None)
            is_backed = all(x and x.hint is not None for x in declared)
            if environment is not None and is_backed:
                if environment._maybe_evaluate_static(guard) == True:  # noqa: E712
                    continue
                if self.for_dynamo:
                    if environment.frozen:
                        raise Lacking("its decomposition serves only some of the sizes")
                    environment.evaluate_expr(guard)
                    continue
            remaining.append(guard)
        return remaining


def _reads_data(schema: Schema, given: dict[str, Any]) -> bool:
    """Whether a size or a number comes from data. The tags also mark ops of which that is true only at times."""
    if schema.name == "index.Tensor":
        return any(index.dtype in (BOOL, U8) for index in values_in(given["indices"]))
    if schema.name == "one_hot":
        return bool(given.get("num_classes", -1) == -1)
    return schema.reads_data and given.get("output_size") is None


class Lowering:
    """The nodes of one graph. `location` and `origin` describe the model's op that is being lowered."""

    def __init__(self, context: Context, *, differentiable: bool) -> None:
        self.context = context
        self.nodes: list[Node] = []
        self.sharing = Sharing(context.converter.hints)
        # The symbols and formulas that an evaluation will have by now.
        self.known: set[Number] = set()
        self.location: Location | None = None
        self.origin = ""
        self.grad_enabled: bool | None = None
        self._differentiable = differentiable
        self._expanding: list[tuple[Any, ...]] = []

    def nested(self, *, differentiable: bool = True) -> Lowering:
        """Return the lowering of a graph that runs within this one, and so has its numbers."""
        inner = Lowering(self.context, differentiable=differentiable and self._differentiable)
        inner.known = set(self.known)
        return inner

    def define_inputs(self, inputs: Sequence[Any]) -> None:
        """Note the numbers that some inputs give."""
        self.define([source.number for source in sources(inputs)])

    def define(self, results: Sequence[Any]) -> None:
        """Note the numbers that some results give."""
        for result in results:
            for number in result.shape if type(result) is Value else (result,):
                if type(number) is not int and not follows(number, self.known):
                    self.known.update([number, *dict(solved(number, self.known))])

    def emit(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any], fresh: bool) -> None:
        """Add a node."""
        for leaf in leaves((*args, *kwargs.values())):
            if type(leaf) in (Symbol, Formula) and not follows(leaf, self.known):
                names = ", ".join(sorted(symbol.name for symbol in symbols_in(leaf) - self.known))
                raise Lacking(f"it needs the number {names}, which no input gives")
        origin = "" if self.origin == op else self.origin
        self.nodes.append(
            Node(op, tuple(args), kwargs, tuple(results), self.location, fresh, self.grad_enabled, origin)
        )
        self.define(results)

    def constant(self, value: Value, array: Array) -> None:
        """Give a value some elements."""
        self.emit("gradkiln.constant", [array], {}, [value], True)

    @contextlib.contextmanager
    def grad_mode(self, enabled: bool | None) -> Iterator[None]:
        """Give the nodes a grad mode, unless it is None."""
        outer, self.grad_enabled = self.grad_enabled, self.grad_enabled if enabled is None else enabled
        try:
            yield
        finally:
            self.grad_enabled = outer

    def lower(self, call: Call) -> None:
        """Add the nodes for a call, or else add none and raise `Lacking`."""
        schema = schema_of(call.op)
        given = schema.named(call.args, call.kwargs)
        if self._is_asserted_item(schema, given, call.returned):
            self.emit("gradkiln.assert_item", [given["self"], call.returned], {}, [], False)
        elif schema.reads_data and self.context.for_dynamo and _reads_data(schema, given):
            raise Lacking("a size or a number comes from its data")
        elif not self._translate(call, schema, given):
            self._expand(call, schema)

    def _is_asserted_item(self, schema: Schema, given: dict[str, Any], number: Any) -> bool:
        """Whether a tensor is read as a number that is known, as after `torch._check`. A program can check that."""
        if schema.name not in ("item", "_local_scalar_dense") or given["self"].dtype.is_floating_point:
            return False
        return number is not None and follows(number, self.known)

    def _translate(self, call: Call, schema: Schema, given: dict[str, Any]) -> bool:
        """Add the node of an op that the table has and accepts."""
        operator, results = OPERATORS.get(schema.name), call.results
        if operator is None:
            return False
        if schema.is_composite and schema.may_share and "memory_format" in given:
            # Whether this copies depends on an order of axes that gradkiln has no name for.
            usual = torch.contiguous_format if schema.name == "contiguous" else torch.preserve_format
            if given["memory_format"] not in (None, usual):
                return False
        if given.get("dtype") is None and results and type(results[0]) is Value:
            self._spell_out_dtype(schema, given, results[0])
        if schema.name == "as_strided":
            source = given["self"]
            self.sharing.note_addressing(source, results[0])
            given["storage_offset"] = difference(results[0].offset, source.offset)
        args, kwargs = completed(schema, given)
        if operator.accepts and not operator.accepts(*args, **kwargs):
            return False
        is_copied_view = schema.name in _COPIED_VIEWS
        self.emit(schema.name, args, kwargs, results, is_copied_view or not schema.may_share)
        if is_copied_view:
            self.sharing.note_copies([given["self"], *results])
        else:
            self._note_sharing(schema, given, results)
        return True

    def _spell_out_dtype(self, schema: Schema, given: dict[str, Any], result: Value) -> None:
        """PyTorch's default dtype need not be gradkiln's."""
        if schema.has_options:
            given["dtype"] = TORCH_DTYPE[result.dtype]
            return
        is_other_float = result.dtype is not F32 and result.dtype.is_floating_point
        if is_other_float and not any(value.dtype.is_floating_point for value in values_in(given.values())):
            raise Lacking(f"it promotes integers to {result.dtype.name}, PyTorch's default dtype")

    def _note_sharing(self, schema: Schema, given: dict[str, Any], results: Sequence[Any]) -> None:
        self.sharing.note_writes(schema.targets(given))
        if schema.may_share:
            # The results lie in the first argument that is written, or else in the first that has tensors.
            candidates = (values_in([given.get(parameter.name)]) for parameter in schema.written or schema.parameters)
            shared = next((tensors for tensors in candidates if tensors), [])
            for result in values_in(results):
                for source in shared:
                    self.sharing.link(result, source, is_view=schema.is_view and len(shared) == 1)

    # Expansion.

    def _expand(self, call: Call, schema: Schema) -> None:
        """Lower a call in the first of its ways that works, and take back the nodes of those that do not."""
        # A decomposition may lead back to its op, and that is progress only if the arguments have changed.
        arguments = leaves((*call.args, *call.kwargs.values()))
        key = call.op, *((x.dtype, x.shape, x.strides) if type(x) is Value else str(x) for x in arguments)
        if key in self._expanding or len(self._expanding) >= _DEEPEST:
            raise Lacking
        failure, count, known = Lacking(), len(self.nodes), set(self.known)
        self._expanding.append(key)
        try:
            for way in self._ways(call, schema):
                try:
                    return way()
                except Lacking as error:
                    # The first reason that has a text is the one to report.
                    failure = failure if failure.args else error
                    self.known = set(known)
                    del self.nodes[count:]
        finally:
            self._expanding.pop()
        raise failure

    def _ways(self, call: Call, schema: Schema) -> Iterator[Callable[[], None]]:
        has_twin = call.op not in OWN and functional_twin(call.op) is not None
        if has_twin:
            yield functools.partial(self._expand_by_twin, call, schema)
        for expansion in expansions(call.op):
            # It is the twin that can be given PyTorch's gradient.
            if expansion.keeps_gradient or not has_twin:
                yield functools.partial(self._expand_by, call, schema, expansion)

    def _expand_by_twin(self, call: Call, schema: Schema) -> None:
        recording = through_twin(call, self.context.sandbox, self.context.converter.hints)
        self._rename(self.replay(recording, call), call, schema)

    def _record(self, call: Call, function: Callable[..., Any], mode: Callable[[], Any]) -> Recording:
        """Run a function on fake tensors for a call's arguments, within the context that `mode` gives."""
        # Some kernels take a way that can be differentiated only if they are asked to.
        requires_grad = self._differentiable and self.grad_enabled is not False and not schema_of(call.op).written

        def code(recorder: Recorder) -> Any:
            args = recorder.fake(list(call.args), requires_grad=requires_grad)
            kwargs = {name: recorder.fake(arg, requires_grad=requires_grad) for name, arg in call.kwargs.items()}
            with mode(), recorder:
                returned = function(*args, **kwargs)
            if returned is NotImplemented:
                raise Lacking
            return returned

        return self.context.sandbox.record(code)

    def _expand_by(self, call: Call, schema: Schema, expansion: Expansion) -> None:
        """Lower a call by an expansion. If that has another gradient, it runs without history and gets PyTorch's."""
        inputs = values_in((*call.args, *call.kwargs.values()))
        has_floats = all(any(x.dtype.is_floating_point for x in xs) for xs in (inputs, values_in(call.results)))
        needs_gradient = self._differentiable and self.grad_enabled is not False and has_floats
        own_gradient = needs_gradient and not expansion.keeps_gradient and not schema.may_share
        with self.grad_mode(False if own_gradient else None):
            # Below autograd, composite ops reach the recorder whole, and so can be found in the table.
            found = self.replay(self._record(call, expansion.function, torch._C._AutoDispatchBelowAutograd), call)
        if own_gradient:
            self.emit(DIFFERENTIATED, [self._gradient(call, schema.name), inputs, found], {}, call.results, True)
        else:
            self._rename(found, call, schema)

    def lower_in_autocast(self, call: Call, dtype: Any) -> None:
        """Add the nodes for a call within `autocast`, with the casts that this makes."""
        schema = schema_of(call.op)
        is_cast = has_kernel(call.op, torch._C.DispatchKey.AutocastCPU)
        # Of the ops that may return a view, only this one may also multiply.
        computes = not schema.may_share or schema.name == "einsum"
        if not (is_cast or (schema.is_composite and computes and not schema.written)):
            return self.lower(call)

        @contextlib.contextmanager
        def mode() -> Iterator[None]:
            # Any other composite op must fall apart, since some of its parts may be cast.
            whole = torch._C._AutoDispatchBelowAutograd() if is_cast else contextlib.nullcontext()
            with whole, torch.autocast("cpu", dtype, cache_enabled=False):
                yield

        return self._rename(self.replay(self._record(call, call.op, mode), call), call, schema)

    def replay(self, recording: Recording, call: Call | None = None) -> list[Any]:
        """Add the nodes for what some code did, and return its results, which must be like those of the `call`."""
        found = list(leaves([recording.returned]))
        if call is not None:
            found = _matched(found, call.results)
        conditions = self.context.unguarded(recording.conditions)
        waiting = [(self.context.converter.number(x, None), str(x)) for x in conditions]
        for value, array in recording.constants:
            self.constant(value, array)
        for inner in recording.calls:
            waiting = self._require(waiting)
            with self.grad_mode(inner.grad_enabled):
                self.lower(inner)
        if self._require(waiting):
            raise Lacking("its decomposition depends on a number that no input gives")
        return found

    def _require(self, conditions: list[tuple[Number, str]]) -> list[tuple[Number, str]]:
        """Add checks of the conditions that can be evaluated by now, and return the others."""
        for condition, text in conditions:
            if follows(condition, self.known):
                message = f"PyTorch's decomposition of this op serves only sizes for which {text}"
                self.emit("_assert_scalar", [condition, message], {}, [], False)
        return [(condition, text) for condition, text in conditions if not follows(condition, self.known)]

    def _rename(self, found: Sequence[Any], call: Call, schema: Schema) -> None:
        """Make the results of an expansion those of its call."""
        if call.results:
            self.emit("gradkiln.same", found, {}, call.results, not schema.may_share)
        for result, source in zip(call.results, found, strict=True):
            if schema.may_share and type(result) is Value:
                self.sharing.link(result, source, is_view=self.sharing.base(source) is not source)

    # Gradients.

    def lower_function(self, function: Any, inputs: list[Value], found: list[Value], results: list[Value]) -> None:
        """Give the results that have been `found` for a custom `autograd.Function` its backward pass."""
        gradient = self._gradient(Call(function, inputs, {}, results), str(function), is_final=True)
        self.emit(DIFFERENTIATED, [gradient, inputs, found], {}, results, True)

    def _gradient(self, call: Call, name: str, *, is_final: bool = False) -> Gradient:
        by_input, grads = derivative_of(call, self.context.sandbox)
        results = [result if type(result) is Value else None for result in call.results]
        # A tensor may be given twice, and its gradients are then added up.
        inputs = [*values_in((*call.args, *call.kwargs.values())), *results, *grads.values()]
        graphs = (self._backward_graph(x, inputs) if isinstance(x, Recording) else x for x in by_input)
        return Gradient(name, tuple(graphs), tuple(grads), is_final)

    def _backward_graph(self, recording: Recording, inputs: Sequence[Value | None]) -> Graph | str:
        """Return the graph of a recorded backward pass, or what it lacks."""
        inner = self.nested(differentiable=False)
        inner.define_inputs(inputs)
        try:
            outputs = inner.replay(recording)
        except Lacking as error:
            names = dict.fromkeys(schema_of(call.op).name for call in recording.calls)
            return str(error) or f"gradkiln lacks {', '.join(name for name in names if name not in OPERATORS)}"
        return inner.sharing.graph(inputs, inner.nodes, outputs, ())


def _matched(found: list[Any], declared: Sequence[Any]) -> list[Any]:
    """Return the results of an expansion, if they can stand for those of its op."""
    if not declared:
        return []
    if len(found) != len(declared):
        raise Lacking
    for ours, theirs in zip(found, declared, strict=True):
        if type(theirs) is Value:
            if type(ours) is not Value or (ours.dtype, ours.ndim) != (theirs.dtype, theirs.ndim):
                raise Lacking
            if any(type(a) is type(b) is int and a != b for a, b in zip(ours.shape, theirs.shape, strict=True)):
                raise Lacking
    return found
