"""Copies a module, with codes and scales in the place of its weights."""

from __future__ import annotations

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradkiln._ops.creation import tensor
from gradkiln._ops.encodings import FLOAT_TYPES, INTEGER_BITS, Encoding
from gradkiln._quantization.roles import Role, roles_in
from gradkiln._quantization.rounding import integer_codes
from gradkiln._tensor import Tensor
from gradkiln.ir.ops.products import WORD_BYTES
from gradkiln.ir.types import F32, Array
from gradkiln.nn._modules import quantized
from gradkiln.nn._modules.module import Module
from gradkiln.nn.parameter import Parameter

_M = TypeVar("_M", bound=Module)
# A weight of three or more axes whose last is shorter than this is taken for filters, and otherwise for matrices.
_WIDEST_FILTER = 32


class Options(NamedTuple):
    """The arguments of `quantize`."""

    scheme: str
    rounds_activations: bool
    group_size: int | None
    skip: tuple[str, ...]
    transposed: tuple[str, ...]


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(name, each) for each in (pattern, f"{pattern}.*")) or name == pattern


def _is_named(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(_matches(name, pattern) for name in names for pattern in patterns)


def _check_names(root: Module, options: Options) -> None:
    """Refuse a pattern that names nothing, and a weight that would keep an earlier scheme unasked."""
    earlier: dict[int, list[str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        for name in quantized.encodings_of(module):
            earlier.setdefault(id(quantized.identity(module, name)), []).append(f"{path}.{name}" if path else name)
    known = [name for name, _ in root.named_parameters(remove_duplicate=False)]
    known += [name for names in earlier.values() for name in names]
    for pattern in (*options.skip, *options.transposed):
        if not _is_named(known, [pattern]):
            raise ValueError(f"{pattern!r} names no parameter of the module, and no submodule that has one")
    for names in earlier.values():
        if not _is_named(names, options.skip):
            raise ValueError(f"{names[0]!r} is already quantised; quantise the original module, or skip that weight")


def _is_weight(parameter: Tensor, scheme: str) -> bool:
    is_matrix = sum(size > 1 for size in parameter.shape) > 1 and parameter.numel() > 0
    return is_matrix and parameter.is_floating_point() and not (parameter.dtype.is_narrow and scheme in FLOAT_TYPES)


def _encoding(name: str, weight: Tensor, roles: Collection[Role], options: Options) -> Encoding:
    scheme, shape, group_size = options.scheme, tuple(weight.shape), options.group_size
    if scheme in FLOAT_TYPES:
        return Encoding(name, scheme, shape, weight.dtype)
    *leading, rows, columns = range(len(shape))
    if Role.COLUMNS in roles and Role.TABLE not in roles:
        order, length = (*leading, columns, rows), shape[rows]
    elif roles or len(shape) == 2 or shape[0] == 1 or shape[-1] >= _WIDEST_FILTER:
        order, length = (*leading, rows, columns), shape[columns]
    else:
        # Convolutions run channels last. In 8 bits one scale serves a whole filter, so that its sum stays an integer.
        order, length = (0, *range(2, len(shape)), 1), math.prod(shape[1:])
        # A depthwise filter is tiny, and has too few terms for their errors to cancel.
        scheme = "int8" if shape[1] == 1 else scheme
        group_size = None if scheme == "int8" else group_size
    # Without a graph, a first axis of 1 tells of a table that is added to each sample, as positions are.
    if Role.TABLE in roles or (shape[0] == 1 and not roles):
        scheme = "int8"
    # The fewest groups of one size that cover a row.
    group = math.ceil(length / math.ceil(length / (group_size or length)))
    group += group % 2 if scheme == "int4" else 0
    # Kernels decode whole words.
    in_words = group + -group % (8 * WORD_BYTES // INTEGER_BITS[scheme])
    if group_size and in_words <= group_size < length:
        group = in_words
    return Encoding(name, scheme, shape, weight.dtype, order, length, group, options.rounds_activations)


def _finite(array: Array, problem: str) -> Array:
    if not np.isfinite(array).all():
        raise ValueError(f"{problem}; mend it, or skip it")
    return array


@np.errstate(over="ignore", under="ignore")
def _parts(weight: Tensor, encoding: Encoding) -> list[Tensor]:
    """Return the tensors that store a weight."""
    refusal = f"cannot quantise {encoding.name!r}, which has"
    numbers = _finite(weight.numpy(force=True), f"{refusal} a NaN or an infinity")
    if numbers.dtype != F32.numpy:
        numbers = _finite(numbers.astype(F32.numpy), f"{refusal} a number too large for float32")
    if encoding.scheme in FLOAT_TYPES:
        dtype = FLOAT_TYPES[encoding.scheme]
        arrays: Sequence[Array] = [
            _finite(numbers.astype(dtype.numpy), f"{refusal} a number too large for {dtype.name}")
        ]
    else:
        matrix = numbers.transpose(encoding.order).reshape(-1, encoding.length)
        arrays = integer_codes(matrix, encoding.group, INTEGER_BITS[encoding.scheme])
    return [tensor(np.ascontiguousarray(array), device=weight.device) for array in arrays]


class _CountingMemo(dict[int, Any]):
    """The memo of `deepcopy`, which counts how often each object is met."""

    def __init__(self, entries: dict[int, Any]) -> None:
        super().__init__(entries)
        self.meetings = Counter[int]()

    def get(self, key: int, default: Any = None) -> Any:
        self.meetings[key] += 1
        return super().get(key, default)


def _copy_around(root: _M, weights: Sequence[Tensor]) -> tuple[_M, Counter[int]]:
    """Return a deep copy that shares the weights, and in how many places it holds each, by their `id`."""
    memo = _CountingMemo({id(weight): weight for weight in weights})
    for module in root.modules():
        # What has history cannot be deep-copied, as the weight that `weight_norm` has last computed.
        for value in (*vars(module).values(), *module._buffers.values()):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(root, memo), memo.meetings


def _places(root: Module) -> dict[int, list[tuple[Module, str]]]:
    places = defaultdict[int, list[tuple[Module, str]]](list)
    # A compiled module shares its tables with the original.
    for module in {id(module._parameters): module for module in root.modules()}.values():
        for name, parameter in module._parameters.items():
            places[id(parameter)].append((module, name))
    return places


def _memory(weight: Tensor) -> Hashable:
    return weight.data_ptr(), weight.dtype, tuple(weight.shape), weight.stride()


def quantized_copy(root: _M, options: Options) -> _M:
    """Do the work of `quantize`."""
    _check_names(root, options)
    # Parameters that are the same elements of the same memory are one weight.
    tied: dict[Hashable, dict[str, Parameter]] = {}
    known_roles = roles_in(root)
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if _is_weight(parameter, options.scheme) and known_roles.get(id(parameter)) != {Role.ELEMENTS}:
            tied.setdefault(_memory(parameter), {})[name] = parameter
    chosen = [names for names in tied.values() if not _is_named(names, options.skip)]
    while True:
        result, meetings = _copy_around(root, [weight for names in chosen for weight in names.values()])
        places = _places(result)
        # Code that holds a weight in a plain list, say, would go on using the floats, and never see a load.
        held = [names for names in chosen if not all(0 < meetings[id(w)] == len(places[id(w)]) for w in names.values())]
        if not held:
            break
        chosen = [names for names in chosen if not any(names is other for other in held)]
        listed = ", ".join(repr(next(iter(names))) for names in held)
        warnings.warn(f"not quantised, since it is also held other than as a parameter: {listed}", stacklevel=4)
    for names in chosen:
        weights, (name, weight) = {id(weight) for weight in names.values()}, next(iter(names.items()))
        roles = {role for key in weights for role in known_roles.get(key, ())}
        encoding = _encoding(name, weight, {Role.COLUMNS} if _is_named(names, options.transposed) else roles, options)
        parts = _parts(weight, encoding)
        for key in weights:
            for module, attribute in places[key]:
                quantized.install(module, attribute, encoding, parts)
    return result
