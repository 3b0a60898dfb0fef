"""What an op's schema says, or should say: its arguments, and which of them it writes or views."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradkiln._ops.devices import contiguous_format, preserve_format
from gradkiln._pytorch.graph import Formula, Symbol, Value, values_in
from gradkiln._pytorch.reading.plain import Lacking, dtype_of

DROPPED = frozenset({"layout", "device", "pin_memory"})
# A schema's defaults give these as their numbers in C++.
_SCALAR_TYPES = (
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
)  # fmt: skip
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format)
# These return their argument or a view of it at times, and their schemas do not say so.
_UNANNOTATED = frozenset({
    "type_as", "einsum", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "cartesian_prod",
    "sum_to_size", "conj_physical", "to_dense", "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout",
    "_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes",
})  # fmt: skip
# These write their running statistics if the argument named here is true, and their schemas do not say so.
_TRACKING = {"batch_norm": "training", "native_batch_norm": "training", "instance_norm": "use_input_stats"}
# These are views by their schemas, but copy at times.
_COPYING = frozenset(["reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"])


class Parameter(NamedTuple):
    """One argument of a schema. `length` is that of a list for which one number may be given."""

    name: str
    type: str
    default: Any
    is_keyword: bool
    is_written: bool
    length: int | None


class Schema(NamedTuple):
    """`name` is the op's key in the table. The result of one that `may_share` can lie in its first tensor's memory."""

    name: str
    parameters: tuple[Parameter, ...]
    written: tuple[Parameter, ...]
    may_share: bool
    is_view: bool
    is_composite: bool
    reads_data: bool
    # Whether it takes a dtype and a device for its result, as a factory does.
    has_options: bool

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call by name."""
        return {**{parameter.name: arg for parameter, arg in zip(self.parameters, args, strict=False)}, **kwargs}

    def targets(self, given: Mapping[str, Any]) -> list[Value]:
        """Return the tensors that a call writes, from its `named` arguments."""
        names = [parameter.name for parameter in self.written]
        if self.name in _TRACKING and given[_TRACKING[self.name]]:
            names += ["running_mean", "running_var"]
        return values_in(given.get(name) for name in names)


def _parameter(argument: Any) -> Parameter:
    kind, default = str(argument.real_type), argument.default_value
    if type(default) is int and "ScalarType" in kind:
        default = _SCALAR_TYPES[default]
    elif type(default) is int and "MemoryFormat" in kind:
        default = _MEMORY_FORMATS[default]
    is_written = bool(argument.alias_info and argument.alias_info.is_write)
    return Parameter(argument.name, kind, default, argument.kwarg_only, is_written, argument.N)


@functools.cache
def schema_of(op: Any) -> Schema:
    """Describe an overload."""
    parameters = tuple(map(_parameter, op._schema.arguments))
    written = tuple(parameter for parameter in parameters if parameter.is_written)
    base = op._schema.name.removeprefix("aten::")
    is_annotated = any(result.alias_info is not None for result in op._schema.returns)
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return Schema(
        str(op).removeprefix("aten.").removesuffix(".default"),
        parameters,
        written,
        may_share=is_annotated or base in _UNANNOTATED,
        is_view=is_annotated and base not in _COPYING,
        is_composite=key in op.py_kernels or has_kernel(op, key),
        reads_data=torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags,
        has_options={"dtype", "device"} <= {parameter.name for parameter in parameters} and bool(op._schema.returns),
    )


def has_kernel(op: Any, key: Any) -> bool:
    """Whether the dispatcher has a kernel for an overload. It does not know those that only TorchScript has."""
    return bool(torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key))


def _constant(argument: Any) -> Any:
    if argument is None or isinstance(argument, Value | int | float | Symbol | Formula | str):
        return argument
    if isinstance(argument, list):
        return [_constant(item) for item in argument]
    if isinstance(argument, torch.memory_format):
        # Where the order of the axes can be seen, the result is laid out afterwards.
        return contiguous_format if argument is torch.contiguous_format else preserve_format
    if isinstance(argument, torch.dtype):
        return dtype_of(argument)
    if isinstance(argument, torch.Generator):
        raise Lacking("gradkiln cannot draw from a torch.Generator")
    raise Lacking(f"gradkiln has no {type(argument).__name__} arguments")


def completed(schema: Schema, given: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return every argument that a translation takes, in gradkiln's terms."""
    args, kwargs = [], {}
    for name, _, default, is_keyword, _, length in schema.parameters:
        if name in DROPPED:
            continue
        argument = _constant(given.get(name, default))
        if length and argument is not None and type(argument) is not list:
            argument = [argument] * length
        if is_keyword:
            kwargs[name] = argument
        else:
            args.append(argument)
    return tuple(args), kwargs
