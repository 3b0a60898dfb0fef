"""A `.pt2` file as the target of a command: the model, and the inputs that it was exported for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gradkiln as gk
from gradkiln._pytorch.exported.model import Model
from gradkiln._pytorch.exported.trees import unflatten
from gradkiln._pytorch.formulas import symbols_in, value_of
from gradkiln._pytorch.graph import Number, Symbol, Value
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import Input, Inputs
from gradkiln.cli.keywords import by_place
from gradkiln.cli.ranges import SizeRange, by_name

# The example for a size, if the file has none.
_USUAL_SIZE = 8


def load_model(source: Any) -> Any:
    """Return the module for the path of a file, or for an exported program."""
    try:
        return gk.from_torch(source)
    except ModuleNotFoundError as error:
        raise CommandError(error) from None


def _given(model: Model, given: Inputs) -> dict[int, Input]:
    """Return the inputs of the command by their places among the leaves of the model's arguments."""
    leaves = model.signature.inputs
    free = [place for place, leaf in enumerate(leaves) if isinstance(leaf.declared, Value) or any(leaf.sizes())]
    fixed = {leaf.path: leaf.declared for place, leaf in enumerate(leaves) if place not in free}
    named = [(x.keyword, x) for x in given.arguments]
    for name, value in given.constants.items():
        if name not in fixed and type(value) is int:
            named.append((name, Input(gk.int64, (value,), is_number=True)))
        elif name not in fixed or repr(value) != repr(fixed[name]):
            raise CommandError(f"the model was not exported with {name}={value!r}")
    found = {free[number]: x for number, x in by_place(named, [leaves[place].path for place in free]).items()}
    for place, x in found.items():
        path, declared = leaves[place]
        if not isinstance(declared, Value) and not x.is_number:
            raise CommandError(f"the input {path!r} is an integer; give it as in {path}=5")
        if isinstance(declared, Value) and (x.is_number or (x.dtype, len(x.shape)) != (declared.dtype, declared.ndim)):
            sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in declared.shape)
            raise CommandError(f"the input {path!r} was exported as {declared.dtype.short}[{sizes}]")
    return found


class _Sizes:
    """Chooses a range and an example for each of a model's symbols: those that the user gives, or else the file's."""

    def __init__(self, model: Model, given: Mapping[int, Input], ranges: Mapping[str, SizeRange]) -> None:
        self.ranges = dict(ranges)
        self._examples = {} if model.examples is None else model.signature.sizes_of(model.examples)
        self._given: dict[str, int | str] = {}
        axes = {}
        for place, leaf in enumerate(model.signature.inputs):
            for axis, (name, size) in enumerate(leaf.sizes()):
                axes[name] = size
                if place in given:
                    self._given[name] = given[place].shape[axis]
        self._chosen: dict[Number, int | str] = {}
        self._values: dict[Symbol, int] = {}
        self._axes = axes
        for symbol, source, factor, constant, lowest, highest, _ in model.signature.roots:
            usual = factor * SizeRange("", lowest, highest).nearest(_USUAL_SIZE) + constant
            equal = [self._given[name] for name, size in axes.items() if size == axes[source] and name in self._given]
            self._chosen[axes[source]] = chosen = self._choose(source, next(iter(equal), source), usual)
            length = chosen if isinstance(chosen, int) else self.ranges[chosen].example
            assert length is not None
            self._values[symbol] = (length - constant) // factor

    def _choose(self, source: str, size: int | str, usual: int) -> int | str:
        """Return a number, or a name that now has a range with an example."""
        if isinstance(size, int):
            if source not in self.ranges:
                return size
            if self.ranges[source].nearest(size) != size:
                raise CommandError(f"{source} is {size} in the input, outside --dim {self.ranges[source]}")
            self.ranges[source] = self.ranges[source]._replace(example=size)
            size = source
        found = self.ranges.get(size, SizeRange(size))
        if found.example is None:
            found = found._replace(example=found.nearest(self._examples.get(source, usual)))
        self.ranges[size] = found
        return found.nearest(0) if found.is_fixed else size

    def of(self, name: str) -> int | str:
        """Return the size of an axis, or its name."""
        declared, given = self._axes[name], self._given.get(name)
        example = value_of(declared, self._values)
        if given is not None and given != example:
            return given
        if declared in self._chosen:
            return self._chosen[declared]
        varying = set().union(*(symbols_in(size) for size, chosen in self._chosen.items() if isinstance(chosen, str)))
        if varying.isdisjoint(symbols_in(declared)):
            return int(example)
        self.ranges[name] = SizeRange(name, example=example)
        return name


def inputs_of(model: Model, given: Inputs, dims: Sequence[SizeRange]) -> Inputs:
    """Return the inputs that a model was exported for, but for what `--input` and `--dim` say of them."""
    signature, chosen = model.signature, _given(model, given)
    sizes = _Sizes(model, chosen, by_name([*given.ranges.values(), *dims]))
    arguments, constants = {}, {}
    for place, leaf in enumerate(signature.inputs):
        shape = tuple(sizes.of(name) for name, _ in leaf.sizes())
        if isinstance(leaf.declared, Value):
            arguments[place] = chosen.get(place, Input(leaf.declared.dtype, shape))._replace(shape=shape)
        elif shape and isinstance(shape[0], str):
            arguments[place] = Input(gk.int64, shape, is_number=True)
        else:
            constants[place] = shape[0] if shape else leaf.declared
    used = [size for x in arguments.values() for size in x.shape if isinstance(size, str)]
    for size in dims:
        if size.name not in used and not (size.is_fixed and any(size.name == r.source for r in signature.roots)):
            names = ", ".join(dict.fromkeys(used)) or "none that vary"
            raise CommandError(f"the model has no size {size.name!r} to choose; it has {names}")
    order = [*arguments, *constants]

    def nest(items: Sequence[Any]) -> dict[str, Any]:
        leaves = [items[order.index(place)] for place in range(len(order))]
        return {name: unflatten(tree, leaves) for name, tree in signature.arguments.items()}

    fixed = {signature.inputs[place].path: value for place, value in constants.items()}
    return Inputs(list(arguments.values()), {name: sizes.ranges[name] for name in used}, fixed, nest)
