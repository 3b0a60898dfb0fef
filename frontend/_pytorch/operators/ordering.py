"""Ops that rest on the order of the elements."""

from __future__ import annotations

from gradkiln._ops import reductions
from gradkiln._pytorch.operators.record import translates

translates("sort sort.stable")(reductions.sort)
translates("argsort argsort.stable")(reductions.argsort)
translates("topk")(reductions.topk)
