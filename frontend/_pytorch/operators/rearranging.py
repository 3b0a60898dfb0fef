"""Ops that copy elements to new places."""

from __future__ import annotations

from gradkiln._ops import rearranging, shapes
from gradkiln._pytorch.operators.record import translates

translates("cat prims.cat")(rearranging.cat)
translates("stack _stack")(rearranging.stack)
translates("flip prims.rev")(rearranging.flip)
translates("roll")(rearranging.roll)
translates("repeat")(rearranging.repeat)
translates("tile")(shapes.tile)
translates("tril")(rearranging.tril)
translates("triu")(rearranging.triu)
translates("repeat_interleave.self_int")(shapes.repeat_interleave)
