"""Turns exported programs, one for each mode of a model, into a module."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.dynamic_shapes import _IntWrapper
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from gradkiln._core.frames import user_location
from gradkiln._pytorch.exported.model import Mode, Model, Place
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.exported.program import LostGradient, Program, Slot, Weight
from gradkiln._pytorch.graph import Graph, Value
from gradkiln._pytorch.reading.exported.arguments import read_signature, read_tree
from gradkiln._pytorch.reading.exported.gradients import lost_gradient
from gradkiln._pytorch.reading.exported.weights import array_of, copied, view_key
from gradkiln._pytorch.reading.locations import location_of
from gradkiln._pytorch.reading.reader import read

_TABLES = {InputKind.PARAMETER: "_parameters", InputKind.BUFFER: "_buffers", InputKind.CONSTANT_TENSOR: "_constants"}
_WRITES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")
_MODE_ARGUMENTS = ("train", "training", "use_input_stats")


class Export(NamedTuple):
    """An `ExportedProgram`, and what only its module can tell.

    That is its `forward`, a hook that export has dropped, whether it drew from Python's or NumPy's generator,
    whether it assigned a new number to an attribute, and whether it seeded PyTorch's generator.
    """

    program: Any
    forward: inspect.Signature | None = None
    hook: str | None = None
    has_drawn: bool = False
    has_assigned: bool = False
    has_seeded: bool = False


class _Held(NamedTuple):
    """An input of the graph that is no argument."""

    place: int
    node: fx.Node
    slot: Slot
    source: Any


def places_of(paths: Mapping[str, object]) -> tuple[Place, ...]:
    """Return the tree for the paths of modules, each after its parent's. Paths with equal values share a module."""
    numbers = {path: number for number, path in enumerate(paths)}
    children = collections.defaultdict(list)
    for path in list(paths)[1:]:
        parent, _, name = path.rpartition(".")
        children[parent].append(name)
    places, firsts = [], dict[object, int]()
    for path in list(paths)[1:]:
        parent, _, name = path.rpartition(".")
        first = firsts.setdefault(paths[path], numbers[path])
        is_numbered = bool(children[path]) and children[path] == [str(n) for n in range(len(children[path]))]
        places.append(Place(numbers[parent], name, path, is_numbered, None if first == numbers[path] else first))
    return tuple(places)


def _refuse(lacking: Mapping[fx.Node, str]) -> None:
    """Raise one error for all that gradkiln lacks."""
    users = collections.defaultdict(list)
    for node, ops in lacking.items():
        # A region such as `no_grad` is one node, which may lack several ops. Each has its reason in brackets.
        for op in re.split(r", (?![^(]*\))", ops):
            users[op].append(node)
    lines = []
    for op, (first, *others) in users.items():
        location = location_of(first)
        where = f", at {location.file}:{location.line}" if location and location.file else ""
        lines.append(f"  {op}{where}" + (f" and {len(others)} more" if others else ""))
    if lines:
        advice = 'torch.compile(model, backend="gradkiln") would leave these to PyTorch'
        raise NotImplementedError("\n".join(["gradkiln lacks what this model needs:", *lines, advice]))


class Importer:
    """Reads the programs of one model, which share its tensors."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = tuple(places)
        self._numbers = {"": 0} | {place.path: number for number, place in enumerate(places, 1)}
        self._sources: dict[Slot, Any] = {}
        # For each slot, the first one that holds the same tensor.
        self._firsts: dict[Slot, Slot] = {}
        self._transient: set[str] = set()

    def _slot(self, spec: Any, source: Any) -> Slot:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            # Those without a name are numbered in each program, so another mode may have used this one.
            names = (spec.target + "_" * count for count in itertools.count())
            slots = (Slot(name, 0, "_constants", name) for name in names)
            return next(slot for slot in slots if view_key(self._sources.get(slot, source)) == view_key(source))
        owner, _, name = spec.target.rpartition(".")
        return Slot(spec.target, self._numbers[owner], _TABLES[spec.kind], name)

    def _held(self, program: Any) -> Iterator[_Held]:
        tensors = {**program.constants, **program.state_dict}
        placeholders = program.graph.find_nodes(op="placeholder")
        for place, (spec, node) in enumerate(zip(program.graph_signature.input_specs, placeholders, strict=True)):
            if spec.kind in _TABLES:
                self._transient.update([spec.target] if spec.persistent is False else [])
                yield _Held(place, node, self._slot(spec, tensors[spec.target]), tensors[spec.target])
            elif spec.kind is not InputKind.USER_INPUT:
                what = f"the object {spec.target}" if spec.target else "an effect token"
                raise NotImplementedError(f"the program takes {what}, and gradkiln has only tensors and numbers")

    def _tie(self, held: Sequence[_Held]) -> None:
        """A file has a tensor for each name. Of those that were one object, the graph reads only one."""
        views = collections.defaultdict(list)
        for item in held:
            views[item.slot.table, view_key(item.source)].append(item)
        for items in views.values():
            are_one = sum(bool(item.node.users) for item in items) <= 1
            for item in items:
                first = next(other for other in items if are_one or other.source is item.source)
                self._firsts.setdefault(item.slot, first.slot)
        for item in held:
            self._sources.setdefault(item.slot, item.source)

    def program(self, export: Export) -> Program:
        """Return the plain program, and note the tensors that it needs."""
        program, signature = export.program, export.program.graph_signature
        fixed = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
        reading = read(program.graph_module, constants={x.arg.name for x in signature.input_specs if x.kind in fixed})
        _refuse(reading.lacking)
        graph, held = reading.graph, list(self._held(program))
        literals = [item for item in held if _is_literal(item)]
        state = [item for item in held if not _is_literal(item)]
        self._tie(state)
        writes = list(_writes(signature))
        used = [item for item in state if item.node.users or item.place in writes]
        arguments = [place for place, spec in enumerate(signature.input_specs) if spec.kind is InputKind.USER_INPUT]
        places = [*(item.place for item in (*used, *literals)), *arguments]
        declared = [
            graph.inputs[place] if not hasattr(given := signature.input_specs[place].arg, "value") else given.value
            for place in arguments
        ]
        checked = read_signature(program, declared, export.forward)
        tied = collections.defaultdict(list)
        for item in state:
            tied[self._firsts[item.slot]].append(item.slot)
        inputs = tuple(graph.inputs[place] for place in places)
        names = (*(item.slot.path for item in (*used, *literals)), *(leaf.path for leaf in checked.inputs))
        lost = _lost(export, state, [place for place in places if isinstance(graph.inputs[place], Value)])
        return Program(
            dataclasses.replace(graph, inputs=inputs, names=names),
            checked,
            weights=tuple(Weight(tuple(tied[self._firsts[item.slot]]), _value(graph, item.place)) for item in used),
            literals=tuple(array_of(item.source, item.slot.path).copy() for item in literals),
            writes=tuple(map(places.index, writes)),
            result=read_tree(program.call_spec.out_spec, itertools.count()),
            lost=lost and LostGradient(lost.culprit, tuple(map(places.index, lost.inputs))),
        )

    def module(
        self, programs: Mapping[Mode, Program | str], switches: tuple[Mode, Mode], examples: Any
    ) -> ImportedModule:
        """Return the module, with copies of the tensors that its programs have noted."""
        firsts = {first.path: self._sources[first] for first in self._firsts.values()}
        copies = copied(firsts, {slot.path for slot in self._sources if slot.table == "_parameters"})
        leaves = examples and tuple(
            array_of(leaf, "an example").copy() if isinstance(leaf, torch.Tensor) else leaf for leaf in examples
        )
        model = Model(self._places, programs, switches, frozenset(self._transient), leaves)
        return ImportedModule(model, {slot: copies[self._firsts[slot].path] for slot in self._sources})


def _value(graph: Graph, place: int) -> Value:
    value = graph.inputs[place]
    assert isinstance(value, Value)
    return value


def _is_literal(item: _Held) -> bool:
    """Whether the model's code makes the tensor anew in each call, as `torch.tensor([1, 2])` does."""
    copies = (torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.clone.default)
    is_lifted = item.slot.table == "_constants" and item.slot.path.rpartition(".")[2].startswith("lifted_tensor_")
    return is_lifted and all(user.target in copies for user in item.node.users)


def _writes(signature: Any) -> Iterator[int]:
    """Yield the input that each mutation output of a functionalized program is for."""
    for output in signature.output_specs:
        if output.kind.name in _WRITES:
            is_argument = output.kind is OutputKind.USER_INPUT_MUTATION
            names = [spec.arg.name if is_argument else spec.target for spec in signature.input_specs]
            yield names.index(output.target)
        elif output.kind is not OutputKind.USER_OUTPUT:
            raise NotImplementedError(f"the program has an output of the kind {output.kind.name}; export only forward")


def _lost(export: Export, state: Sequence[_Held], tensors: Sequence[int]) -> LostGradient | None:
    """Return what is lost for some of the graph's inputs, of which `tensors` may have gradients."""
    hooked = (f"the hook on {item.slot.path}" for item in state if _has_hook(item.source))
    if hook := export.hook or next(hooked, None):
        return LostGradient(hook, tuple(tensors))
    if found := lost_gradient(export.program.graph):
        placeholders = export.program.graph.find_nodes(op="placeholder")
        return LostGradient(found[0], tuple(place for place in tensors if placeholders[place] in found[1]))
    return None


def _has_hook(source: Any) -> bool:
    return bool(source._backward_hooks or source._post_accumulate_grad_hooks)


def _sign_of_mode(node: fx.Node) -> bool | None:
    """Return whether an op says that the model was training, if it says anything."""
    if not hasattr(node.target, "_schema"):
        return None
    parameters = node.target._schema.arguments
    given = {p.name: p.default_value for p in parameters} | node.kwargs
    given |= {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    if 0 in (given.get("dropout_p"), given.get("dropout"), given.get("p") if "train" in given else None):
        return None
    if given.get("running_mean", True) is None:
        return None
    if node.target is torch.ops.aten._native_batch_norm_legit_no_training.default:
        return False
    if node.target is torch.ops.aten._native_batch_norm_legit.no_stats:
        return None
    flags = [given[name] is not False for name in _MODE_ARGUMENTS if name in given]
    return flags[0] if flags else True if torch.Tag.nondeterministic_seeded in node.target.tags else None


def _module_paths(program: Any) -> Iterator[str]:
    """Yield the path of each module that a program knows of, after those of its parents."""
    owned = (InputKind.PARAMETER, InputKind.BUFFER)
    owners = (spec.target.rpartition(".")[0] for spec in program.graph_signature.input_specs if spec.kind in owned)
    for path in ("", *(entry.fqn for entry in program.module_call_graph if "@" not in entry.fqn), *owners):
        yield from itertools.accumulate(path.split("."), "{}.{}".format)


def warn(message: str) -> None:
    """Warn at the user's line."""
    file, line, *_ = user_location() or ("", 0)
    warnings.warn_explicit(message, UserWarning, file, line)


def _warn_of_shared_examples(program: Any, plain: Program, examples: Sequence[Any]) -> None:
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    unused = {node.name for node in program.graph.find_nodes(op="placeholder") if not node.users}
    leaves = list(zip(plain.signature.inputs, names, examples, strict=True))
    for (leaf, name, example), (other, other_name, twin) in itertools.permutations(leaves, 2):
        if isinstance(example, torch.Tensor) and example is twin and name in unused and other_name not in unused:
            warn(
                f"{leaf.path} and {other.path} were one tensor at export, so the program reads {other.path} for both; "
                "export it with a clone"
            )


def examples_of(program: Any) -> list[Any] | None:
    """Return the leaves of the arguments at export, if the program has kept them."""
    if not program.example_inputs:
        return None
    return [leaf.val if isinstance(leaf, _IntWrapper) else leaf for leaf in tree_leaves(program.example_inputs)]


def convert_program(program: Any) -> ImportedModule:
    """Return the module for an `ExportedProgram`, whose mode is what its ops show, if they show any."""
    places = places_of({path: path for path in _module_paths(program)})
    importer = Importer(places)
    plain, examples = importer.program(Export(program)), examples_of(program)
    if examples:
        _warn_of_shared_examples(program, plain, examples)
    graphs = (module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
    signs = {_sign_of_mode(node) for graph in graphs for node in graph.nodes} - {None}
    is_training, count = True in signs, len(places) + 1
    reason = (
        f"it was exported for {'training' if is_training else 'evaluation'}. Export it in the other mode, or give "
        "from_torch the PyTorch module itself, for both"
    )
    switches = (False,) * count, (True,) * count
    programs: dict[Mode, Program | str] = {
        switches[is_training]: plain,
        switches[not is_training]: reason if signs else plain,
    }
    return importer.module(programs, switches, examples)
