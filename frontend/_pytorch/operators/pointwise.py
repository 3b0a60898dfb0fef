"""Elementwise ops."""

from __future__ import annotations

from gradkiln._ops import pointwise
from gradkiln._pytorch.operators.record import translates

translates("add.Tensor")(pointwise.add)
translates("mul.Tensor mul.Scalar")(pointwise.mul)
translates("relu")(pointwise.relu)
