"""Writes an in-place op, or an `out=` one, as its functional twin followed by a copy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Formula, Symbol, Value
from gradkiln._pytorch.reading.plain import TORCH_DTYPE, Lacking, dtype_of
from gradkiln._pytorch.reading.sandbox import Call, Recorder, Recording, Sandbox
from gradkiln._pytorch.reading.schemas import DROPPED, schema_of

aten = torch.ops.aten


def _overloads(op: Any) -> Iterator[Any]:
    """Yield the overloads among which an op's twin may be."""
    name = op._schema.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for packet in (getattr(getattr(torch.ops, op.namespace), x, None) for x in (name, f"{name}_functional")):
        if packet is not None:
            yield from (getattr(packet, overload) for overload in packet.overloads())


@functools.cache
def functional_twin(op: Any) -> tuple[Any, dict[str, str]] | None:
    """Return the overload that gives what an in-place or `out=` one stores, and its names for the arguments."""
    schema = schema_of(op)
    is_in_place = schema.written == schema.parameters[:1] and op._schema.name.endswith("_")
    if not (schema.written and (is_in_place or all(parameter.is_keyword for parameter in schema.written))):
        return None
    inputs = [parameter for parameter in schema.parameters if is_in_place or not parameter.is_written]
    # An `out=` overload has no options for its result.
    options = (DROPPED | {"dtype"}) - {parameter.name for parameter in inputs}
    for other in _overloads(op):
        twin = schema_of(other)
        theirs = [parameter for parameter in twin.parameters if parameter.name not in options]
        if not twin.written and [x.type for x in theirs] == [x.type for x in inputs]:
            return other, {a.name: b.name for a, b in zip(inputs, theirs, strict=True)}
    return None


def _at_hints(argument: Any, hints: Mapping[Symbol, Any]) -> Any:
    if isinstance(argument, list):
        return [_at_hints(item, hints) for item in argument]
    if isinstance(argument, Value):
        shape, strides = (tuple(value_of(x, hints) for x in xs) for xs in (argument.shape, argument.strides))
        return Value(argument.dtype, shape, strides)
    return value_of(argument, hints) if isinstance(argument, Symbol | Formula) else argument


def through_twin(call: Call, sandbox: Sandbox, hints: Mapping[Symbol, Any]) -> Recording:
    """Return the calls that compute what an op stores, and then store it."""
    schema, found = schema_of(call.op), functional_twin(call.op)
    assert found is not None
    twin, names = found
    given, parameters = schema.named(call.args, call.kwargs), schema_of(twin).parameters
    targets = schema.targets(given)
    kwargs = {names[x.name]: given.get(x.name, x.default) for x in schema.parameters if x.name in names}
    if any(x.name == "dtype" for x in parameters) and kwargs.get("dtype") is None:
        kwargs["dtype"] = TORCH_DTYPE[targets[0].dtype]
    args = [kwargs.pop(x.name, x.default) for x in parameters if not x.is_keyword]
    stored = [dataclasses.replace(value) for value in call.results or targets]
    if schema_of(twin).is_view:
        return Recording([Call(twin, args, kwargs, stored)], stored)

    def at_fixed_sizes(recorder: Recorder) -> Any:
        options = {name: recorder.fake(_at_hints(option, hints)) for name, option in kwargs.items()}
        results = twin(*recorder.fake(_at_hints(args, hints)), **options)
        return [result.dtype for result in torch.utils._pytree.tree_leaves(results)]

    # Only the dtypes are not known yet, and fixed sizes give those far more quickly than symbols.
    dtypes = [dtype_of(dtype) for dtype in sandbox.record(at_fixed_sizes).returned]
    results = [Value(dtype, value.shape, value.strides) for dtype, value in zip(dtypes, stored, strict=True)]
    calls = [Call(twin, args, kwargs, results)]
    for target, result, value in zip(targets, results, stored, strict=True):
        if target.shape == value.shape:
            calls.append(Call(aten.copy_.default, [target, result], {}, value))
        elif 0 in target.shape:
            calls.append(Call(aten._to_copy.default, [result], {"dtype": TORCH_DTYPE[target.dtype]}, value))
        else:
            raise Lacking("it resizes a tensor that has elements")
    return Recording(calls, stored)
