"""Keeps a graph that writes to its inputs right when they share memory.

AOTAutograd replaces each write by a new value, which is right only for the sharing that it was shown. Dynamo does not
guard that. So each call is looked at, and one that shares otherwise goes through AOTAutograd again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from gradkiln._capture.cache import MISSES_BEFORE_WARNING
from gradkiln._pytorch.dynamo.geometry import span
from gradkiln._pytorch.dynamo.inputs import attributes_of, inputs_of
from gradkiln._pytorch.dynamo.options import Options, report_lacking

Compiled = Callable[..., Any]


class Effects(NamedTuple):
    """The places of the inputs that a graph may write to, and whether it returns any input or a view of one."""

    written: Collection[int] = ()
    returns_inputs: bool = False


def _has_address(obj: Any) -> bool:
    is_plain = isinstance(obj, torch.Tensor) and type(obj).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and obj.layout is torch.strided and not obj.is_meta


def _nbytes(tensor: Any) -> int:
    return int(span(tensor.shape, tensor.stride()) * tensor.itemsize)


def _form(obj: Any) -> Hashable:
    return (obj.shape, obj.stride()) if _has_address(obj) else obj if isinstance(obj, int) else None


class Aliasing:
    """Chooses what runs each call of Dynamo's `module`, which writes to inputs.

    The module's attributes count as its first inputs. `compiled` is what AOTAutograd has made of the `examples`, and
    `compile_for` asks it again.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        effects: Effects,
        examples: Sequence[Any],
        compiled: Compiled,
        compile_for: Callable[[Sequence[Any]], Compiled],
        options: Options,
    ) -> None:
        self._module, self._compiled, self._compile_for = module, compiled, compile_for
        self._written, self._returns_inputs = frozenset(effects.written), effects.returns_inputs
        self._options = options
        self._attributes = tuple(attributes_of(module).values())
        given, examples = inputs_of(module, examples), (*self._attributes, *examples)
        self._places = [place for place, example in enumerate(examples) if _has_address(example)]
        self._nbytes = [_nbytes(examples[place]) if given[place].has_fixed_sizes else None for place in self._places]
        self._traced_sharing = self._sharing(examples)
        self._by_sharing: dict[Hashable, Compiled] = {}

    def _overlaps(self, inputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
        """Yield pairs of inputs whose spans of memory overlap, and of which one is written."""
        starts = [inputs[place].data_ptr() for place in self._places]
        # In the order of addresses: the ends and the places of the inputs that may reach the next, and the last end.
        reaching: list[tuple[int, int]] = []
        furthest = 0
        for start, place, nbytes in sorted(zip(starts, self._places, self._nbytes, strict=True)):
            end = start + (_nbytes(inputs[place]) if nbytes is None else nbytes)
            if start >= furthest:
                reaching, furthest = [(end, place)], end
            elif end > start:
                others = (other for other_end, other in reaching if other_end > start)
                yield from ((other, place) for other in others if {other, place} & self._written)
                reaching.append((end, place))
                furthest = max(furthest, end)

    def _sharing(self, inputs: Sequence[Any]) -> Hashable:
        """Describe how the inputs lie that share a storage with a written one, which is what AOTAutograd goes by."""
        groups = defaultdict(list)
        for place in self._places:
            groups[inputs[place].untyped_storage()._cdata].append(place)
        shared = [group for group in groups.values() if len(group) > 1 and not self._written.isdisjoint(group)]

        def position(place: int) -> Hashable:
            tensor = inputs[place]
            return place, tensor.storage_offset(), tensor.untyped_storage().nbytes(), _form(tensor), _form(tensor._base)

        return tuple(tuple(map(position, group)) for group in shared)

    def call(self, *inputs: Any) -> Any:
        """Run the graph."""
        return self._choose(inputs)(*inputs)

    def _choose(self, arguments: Sequence[Any]) -> Compiled:
        inputs = (*self._attributes, *arguments)
        pairs = [(inputs[a], inputs[b]) for a, b in self._overlaps(inputs)]
        if not (pairs or self._traced_sharing):
            return self._compiled
        if any(a.dtype is not b.dtype or a.untyped_storage() is not b.untyped_storage() for a, b in pairs):
            return self._left_to_pytorch("in another dtype or through another storage")
        sharing = self._sharing(inputs)
        if sharing and self._returns_inputs:
            # AOTAutograd merges such inputs into one tensor, and would take the returned views of that.
            return self._left_to_pytorch("and returns a view of an input")
        if sharing == self._traced_sharing:
            return self._compiled
        key = sharing, tuple(map(_form, inputs))
        if key not in self._by_sharing:
            if len(self._by_sharing) >= MISSES_BEFORE_WARNING:
                return self._left_to_pytorch("in ever new ways")
            try:
                self._by_sharing[key] = self._compile_for(arguments)
            except (DataDependentOutputException, DynamicOutputShapeException):
                # Only Dynamo can give symbols to the sizes and the numbers that come from data.
                self._by_sharing[key] = self._left_to_pytorch("in a new way, and that takes sizes from data")
        return self._by_sharing[key]

    def _left_to_pytorch(self, how: str) -> Compiled:
        what = f"a call that writes to an input that shares memory with another {how}"
        report_lacking({what: None}, self._options)
        return self._module  # type: ignore[no-any-return]
