"""Ops without operands."""

from __future__ import annotations

import numpy as np

from gradkiln.ir.op import Op, require
from gradkiln.ir.sizes import Dim, SymInt, hint
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import I64, Array, Scalar, TensorType, convert_scalar


def _given_type(*, type: TensorType) -> TensorType:
    require(isinstance(type, TensorType), "expected a tensor type")
    return type


def _full_type(*, type: TensorType, value: Scalar) -> TensorType:
    require(not isinstance(value, SymInt), "a value that depends on a symbol needs full_symbolic")
    held = convert_scalar(value, type.dtype)
    require(held == value or held != held, "the element type cannot hold the value")
    return type


def _symbolic_type(*, type: TensorType, value: Dim) -> TensorType:
    require(isinstance(value, SymInt), "expected a size that depends on a symbol")
    # Other values of the symbols are checked when a call brings them.
    require(abs(hint(value)) < 2**63, "the size may not fit in an i64")
    return type


def _iota_type(*, type: TensorType) -> TensorType:
    require(type.dtype is I64 and len(type.shape) == 1, "expected a vector of i64")
    return type


def _constant_type(*, type: TensorType, value: Array) -> TensorType:
    require(value.shape == type.shape and value.dtype == type.dtype.numpy, "the data is of another type")
    return type


def _repeat(*, type: TensorType, value: Scalar = 0) -> Array:
    element = np.array(value, type.dtype.numpy)
    return np.ndarray(type.shape, element.dtype, element, strides=(0,) * len(type.shape))


def _poison(*, type: TensorType) -> Array:
    # Conspicuous contents let the interpreter expose a pass that reads them.
    return _repeat(type=type, value=np.nan if type.dtype.is_floating_point else convert_scalar(0x55, type.dtype))


RECORDS = (
    Op("full", Kind.FILL, _full_type, _repeat),
    # A symbolic size as a number, such as the count in a mean. It becomes a `full` when its symbols are fixed.
    Op("full_symbolic", Kind.FILL, _symbolic_type, _repeat, is_fill=False, is_static=False),
    # A gradient that is needed but never came. The zero-init pass removes it.
    Op("absent", Kind.FILL, _given_type, _repeat),
    Op("zero_init", Kind.FILL, _given_type, _repeat),
    Op("empty", Kind.EMPTY, _given_type, _poison),
    Op("iota", Kind.IOTA, _iota_type, lambda type: np.arange(type.shape[0], dtype=np.int64)),
    Op("constant", Kind.CONSTANT, _constant_type, lambda type, value: value.view()),
)
