"""A part of a graph that gradkiln compiles: its programs, and the choice of one for each call."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from gradkiln._backend.devices import HOST
from gradkiln._capture.cache import MAX_TRACES, MISSES_BEFORE_WARNING, counters
from gradkiln._capture.compiled import CompiledGraph, announce
from gradkiln._capture.notices import RetraceWarning
from gradkiln._capture.recording.sizes import exactly
from gradkiln._core.modes import CompileError, modes
from gradkiln._pytorch.dynamo.freezing import Frozen, can_freeze
from gradkiln._pytorch.dynamo.geometry import Geometries, Geometry
from gradkiln._pytorch.dynamo.memory import Inputs, Results
from gradkiln._pytorch.dynamo.recording import Bounds, Recording
from gradkiln._pytorch.dynamo.threads import shared_team
from gradkiln._pytorch.graph import Graph
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime import claims, collector, forking, signals  # noqa: F401 (it registers what `fork` waits for)
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import CPU

_T = TypeVar("_T")

# For so many values of the symbols, a call works nothing out.
_MOST_REMEMBERED = 256
# A weight is an ordinary input once it has changed so often, each time within so many calls of being frozen.
_MOST_CHANGES = 2
_FEW_CALLS = 16
_SCALAR_BYTES = 8
_address = torch._C.TensorBase.data_ptr


def _remembered(cache: dict[Any, _T], key: tuple[Any, ...], entry: _T) -> _T:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = entry
    return entry


class Refused(Exception):
    """Recording a part has shown that gradkiln cannot do something in it."""


class Signature(NamedTuple):
    """What a part is told beside its graph. The places are among its tensors, and `internal` among its outputs.

    `weights` may be frozen. The user never sees an `internal` output.
    """

    name: str
    input_names: Sequence[str]
    bounds: Sequence[Bounds]
    written: Sequence[int]
    weights: Sequence[int]
    internal: Sequence[bool]


class _Program:
    """A recording and its native code."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._executable = Executable(HOST.build(run_passes(recording.graph)))
        self._watched: CompiledGraph | None = None

    def run(self, inputs: Sequence[int], results: Sequence[int], sizes: Sequence[int]) -> None:
        """Read and write at these addresses, under the search for NaNs if there is one."""
        if modes.nans is None:
            self._executable.run_into(inputs, results, sizes, shared_team(self._executable))
            return
        self._watched = self._watched or CompiledGraph(self.recording.graph, {}, {})
        for address, storage in zip(results, self._watched.run(inputs, sizes), strict=True):
            ctypes.memmove(address, storage.address, storage.array.nbytes)


class _Layouts(NamedTuple):
    """How the tensors lie at some values of the symbols."""

    inputs: Inputs
    outputs: list[Geometry]


class _Plan(NamedTuple):
    """The program for some values of the symbols, with its sizes and the addresses of its scalars in `memory`."""

    program: _Program
    sizes: tuple[int, ...]
    scalars: list[int]
    memory: Any


class _Variant:
    """The programs for one set of frozen weights, and their plans by the values of the symbols.

    Dynamo gives all instances of a class one graph, so a part may have many. Without `freeze` it has one.
    """

    def __init__(self, tensors: Sequence[Any], places: Sequence[int]) -> None:
        programs, plans = list[_Program](), dict[tuple[Any, ...], _Plan]()

        # Packed weights go with the model.
        def clear() -> None:
            programs.clear()
            plans.clear()

        self.frozen = Frozen(tensors, places, clear)
        self.programs, self.plans = programs, plans
        self.calls = 0


class Part:
    """Runs `graph`, whose inputs are symbols and then tensors. Several threads may call it at once."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self._graph = graph
        self._signature = signature
        declared: Sequence[Any] = graph.inputs
        self._symbols, tensors = declared[: len(signature.bounds)], declared[len(signature.bounds) :]
        self._inputs, self._outputs = Geometries(tensors), Geometries(graph.outputs)
        self._why_retraced = "its ops depend on the values of sizes or numbers that vary"
        self._results = [Results(may_have_room=internal) for internal in signature.internal]
        self._variants: list[_Variant] = []
        self._layouts: dict[tuple[Any, ...], _Layouts] = {}
        # By the place of a weight, how often it has changed soon after it was frozen.
        self._changes = Counter[int]()

    def run(self, values: tuple[Any, ...], tensors: Sequence[Any]) -> list[Any]:
        """Return the outputs for some values of the symbols and some tensors."""
        key = tuple(map(exactly, values))
        layouts = self._layouts.get(key) or self._new_layouts(key, values)
        addresses = list(map(_address, tensors))
        copies = layouts.inputs.copies(tensors, addresses)
        given = tensors
        if copies:
            tensors = [copies.get(place, tensor) for place, tensor in enumerate(given)]
            addresses = list(map(_address, tensors))
        variant = self._variant_for(tensors, addresses)
        plan = variant.plans.get(key) if variant else None
        if plan is None:
            plan = claims.compiling(id(self), functools.partial(self._plan, key, values, tensors, addresses))
        recording = plan.program.recording
        inputs = [addresses[place] for place in recording.tensors]
        if recording.is_random:
            seed = torch.empty(2, dtype=torch.int64, device=CPU).random_()
            inputs.append(_address(seed))
        outputs = list(map(Results.take, self._results, layouts.outputs))
        plan.program.run(inputs + plan.scalars, list(map(_address, outputs)), plan.sizes)
        counters.runs += 1
        for place in copies.keys() & self._signature.written if copies else ():
            given[place].detach().copy_(copies[place])
        return outputs

    def _new_layouts(self, key: tuple[Any, ...], values: Sequence[Any]) -> _Layouts:
        symbols = dict(zip(self._symbols, values, strict=True))
        inputs = Inputs(self._inputs.at(symbols), self._signature.input_names)
        return _remembered(self._layouts, key, _Layouts(inputs, self._outputs.at(symbols)))

    def _variant_for(self, tensors: Sequence[Any], addresses: Sequence[int]) -> _Variant | None:
        for variant in self._variants:
            if variant.frozen.holds(tensors, addresses):
                variant.calls += 1
                return variant
        return None

    def _new_variant(self, tensors: Sequence[Any], addresses: Sequence[int]) -> _Variant:
        """Drop the programs whose weights are out of date, and freeze those of a call."""
        kept, changed_soon = [], set[int]()
        for old in self._variants:
            outdated = old.frozen.outdated(tensors, addresses)
            if not outdated:
                kept.append(old)
            elif old.calls < _FEW_CALLS:
                changed_soon.update(outdated)
        self._changes.update(changed_soon)
        if len(kept) >= MAX_TRACES:
            # There are too many models to have programs for each. From now on, only what they share is frozen.
            self._changes.update(dict.fromkeys(kept[-1].frozen.moved(addresses), _MOST_CHANGES))
        steady = [place for place in self._signature.weights if self._changes[place] < _MOST_CHANGES]
        variant = _Variant(tensors, [place for place in steady if can_freeze(tensors[place])])
        self._variants = [*kept, variant]
        return variant

    def _plan(self, key: tuple[Any, ...], values: Sequence[Any], tensors: Sequence[Any], addresses: list[int]) -> _Plan:
        variant = self._variant_for(tensors, addresses) or self._new_variant(tensors, addresses)
        for program in variant.programs:
            if numbers := program.recording.numbers(values):
                break
        else:
            with signals.deferred(), collector.paused_if_alone(), signals.allowed():
                program = self._compile(values, variant.frozen)
            numbers = program.recording.numbers(values)
            assert numbers, "a trace fits its own call"
            variant.programs[:] = [program, *variant.programs[: MAX_TRACES - 1]]
            if len(variant.programs) == MISSES_BEFORE_WARNING:
                message = f"{self._signature.name} keeps being compiled anew, because {self._why_retraced}"
                warnings.warn(message, RetraceWarning, stacklevel=1)
        memory = ctypes.create_string_buffer(numbers.scalars)
        scalars = [ctypes.addressof(memory) + offset for offset in range(0, len(numbers.scalars), _SCALAR_BYTES)]
        return _remembered(variant.plans, key, _Plan(program, numbers.sizes, scalars, memory))

    def _compile(self, values: Sequence[Any], frozen: Frozen) -> _Program:
        signature = self._signature

        def attempt(bounds: Sequence[Bounds] | None) -> _Program:
            constants = dict(zip(frozen.places, frozen.addresses, strict=True))
            recording = Recording(self._graph, signature.input_names, values, bounds, constants)
            announce(signature.name, recording.graph, recording.graph, CPU)
            return _Program(recording)

        if values:
            # What runs at fixed sizes must also run once they vary, and an error should speak of plain numbers.
            try:
                return attempt(signature.bounds)
            except Exception as error:
                self._why_retraced = f"it fails with sizes that vary: {error}"
        try:
            return attempt(None)
        except (NotImplementedError, CompileError) as error:
            raise Refused(str(error)) from error
