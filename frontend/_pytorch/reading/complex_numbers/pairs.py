"""Lowers a call that has complex tensors, each of which is a pair of real ones in the plain graph.

The parts are copies, where PyTorch may have views. `Sharing` refuses what could show that.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gradkiln._pytorch.graph import Formula, Value, leaves, values_in
from gradkiln._pytorch.reading.complex_numbers.fourier import TRANSFORMS
from gradkiln._pytorch.reading.complex_numbers.rules import RULES, Complex
from gradkiln._pytorch.reading.lowering import Lowering
from gradkiln._pytorch.reading.plain import Converter, Lacking
from gradkiln._pytorch.reading.sandbox import Call, Recorder
from gradkiln._pytorch.reading.schemas import schema_of

aten = torch.ops.aten
_RULES = RULES | TRANSFORMS
# PyTorch's composite ops, such as `stft`, call these on tensors of their own.
_IN_PLACE = {aten.transpose_.default: aten.transpose.int, aten.squeeze_.dim: aten.squeeze.dim}


@dataclass(frozen=True)
class Pair:
    """A complex tensor of the graph that is being read."""

    real: Value
    imag: Value


def has_complex(values: Any) -> bool:
    """Whether there is a complex tensor among some nested values."""
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(values))


def is_transform(op: Any) -> bool:
    """Whether the op is made of Fourier transforms, with complex numbers within even if it takes and gives none."""
    return schema_of(op).is_composite and schema_of(op).name.startswith(("fft_", "stft"))


def pair_for(fake: Any, converter: Converter) -> Pair:
    """Return new values for the parts of a complex tensor."""
    return Pair(converter.tensor(fake, fake.dtype.to_real()), converter.tensor(fake, fake.dtype.to_real()))


def interleaved(pair: Pair) -> Value:
    """Return the real tensor that a complex one's memory holds, which has the two parts along a new last axis."""
    *strides, offset = (
        2 * n if isinstance(n, int) else Formula("Mul", (2, n)) for n in (*pair.real.strides, pair.real.offset)
    )
    return Value(pair.real.dtype, (*pair.real.shape, 2), (*strides, 1), offset)


class _Parts(TorchDispatchMode):  # type: ignore[misc]
    """Above the recorder, puts the ops of a rule in the place of each op on complex tensors."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        # By their `id`, with the tensors themselves to keep that theirs.
        self._parts: dict[int, tuple[Complex, Any]] = {}

    def fake(self, argument: Any) -> Any:
        """Return what PyTorch takes for a plain argument."""
        if not isinstance(argument, Pair):
            return self._recorder.fake(argument)
        parts = Complex(self._recorder.fake(argument.real), self._recorder.fake(argument.imag))
        return self._joined(torch.empty(parts.real.shape, dtype=parts.real.dtype.to_complex()), parts)

    def split(self, x: Any) -> Any:
        """Return the parts of a complex tensor, or else the argument."""
        if not has_complex(x):
            return x
        if id(x) not in self._parts:
            raise Lacking("it makes a complex constant")
        return self._parts[id(x)][0]

    def _joined(self, inferred: Any, found: Any) -> Any:
        if not isinstance(found, Complex):
            return found
        if not inferred.is_complex():
            raise Lacking("it discards an imaginary part")
        self._parts[id(inferred)] = found, inferred
        return inferred

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or (schema_of(op).written and not has_complex((args, kwargs))):
            return op(*args, **kwargs)
        with _pop_mode_temporarily(), self._recorder.sandbox.inferring():
            # The parts are conjugated at once, and PyTorch must not do it again.
            inferred = tree_map_only(torch.Tensor, torch.Tensor.resolve_conj, op(*args, **kwargs))
        if not (has_complex((args, kwargs, inferred)) or is_transform(op)):
            return op(*args, **kwargs)
        op = _IN_PLACE.get(op, op)
        schema = schema_of(op)
        if schema.name in _RULES:
            dtype = next((x.dtype.to_real() for x in tree_leaves(inferred) if x is not None), None)
            args, kwargs = tree_map(self.split, (args, kwargs))
            return tree_map(self._joined, inferred, _RULES[schema.name](op, dtype, *args, **kwargs))
        if not schema.is_composite:
            raise Lacking(f"gradkiln has no complex {schema.name}")
        with self:
            return op.decompose(*args, **kwargs)


def _flat(results: Any) -> list[Any]:
    return list(leaves([x.real, x.imag] if isinstance(x, Pair | Complex) else x for x in results))


def lower_complex(lowering: Lowering, call: Call) -> None:
    """Add the nodes for a call, among whose arguments or results there are pairs."""
    schema = schema_of(call.op)
    if schema.written:
        raise Lacking("it works in place on complex numbers")

    def code(recorder: Recorder) -> Any:
        parts = _Parts(recorder)
        args, kwargs = tree_map(parts.fake, (list(call.args), dict(call.kwargs)))
        with torch._C._AutoDispatchBelowAutograd(), recorder, parts:
            return _flat(map(parts.split, tree_leaves(call.op(*args, **kwargs))))

    results = _flat(call.results)
    found = lowering.replay(lowering.context.sandbox.record(code), call._replace(returned=results))
    lowering.emit("gradkiln.same", found, {}, results, True)
    if schema.may_share:
        lowering.sharing.note_copies(values_in((call.args[0], *call.results)))
