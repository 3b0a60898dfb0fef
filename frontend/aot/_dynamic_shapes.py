"""Reads `dynamic_shapes`, and gives a trace the symbols that it asks for."""

from __future__ import annotations

import inspect
import operator
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradkiln._core.dims import Dim, DimHint
from gradkiln._core.modules import ModuleBase
from gradkiln._core.pytorch import is_pytorch
from gradkiln._core.pytree import children, is_container, with_children
from gradkiln._tensor import Tensor
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.sizes import UNBOUNDED, SizeScope
from gradkiln.ir.types import DTYPES, Shape

# The axes of one input that vary.
Varying: TypeAlias = dict[int, Dim | DimHint]
# The words of the IR's text, and the names that a `SizeScope` makes up.
_RESERVED = re.compile(rf"min|max|inf|nan|true|false|{'|'.join(DTYPES)}|.*_by_\d+")


class VaryingInt(int):
    """The example for an integer argument that varies. It counts as an input with one axis, of that size."""


def _with_own_dims(spec: Any) -> Any:
    """Return `dynamic_shapes` with gradkiln's Dims for PyTorch's, whose default ends count as left out."""
    if is_pytorch(spec, "export.dynamic_shapes._DimHint"):
        return DimHint(spec.type.name, spec.min, spec.max)
    if is_pytorch(spec, "export.Dim"):
        if hasattr(spec, "root"):
            return (spec.fn(1) - spec.fn(0)) * _with_own_dims(spec.root) + spec.fn(0)
        return Dim(spec.__name__, min=spec.min or None, max=spec.max if spec.max <= UNBOUNDED else None)
    if is_container(spec) and not isinstance(spec, DimHint):
        return with_children(spec, {key: _with_own_dims(item) for key, item in children(spec).items()})
    return spec


def _axis_specs(shape: Shape, spec: Any, path: str) -> dict[int, Any]:
    if isinstance(spec, tuple | list):
        if len(spec) != len(shape):
            raise ValueError(f"dynamic_shapes has {counted(len(spec), 'size')} for {path}, of shape {list(shape)}")
        return dict(enumerate(spec))
    if not isinstance(spec, Mapping):
        raise TypeError(f"expected a dict or a tuple of axes for {path} in dynamic_shapes, but got {spec!r}")
    for axis in spec:
        if type(axis) is not int or not -len(shape) <= axis < len(shape):
            raise ValueError(f"dynamic_shapes has the axis {axis!r} for {path}, of shape {list(shape)}")
    specs = {axis % len(shape): item for axis, item in spec.items()}
    if len(specs) < len(spec):
        raise ValueError(f"dynamic_shapes has an axis of {path} twice")
    return dict(sorted(specs.items()))


def _varies(size: int, spec: Any, place: str) -> bool:
    if type(spec) is int and spec != size:
        raise ValueError(f"dynamic_shapes says that {place} is {spec}, but in the example it is {size}")
    if not (spec is None or type(spec) is int or isinstance(spec, Dim | DimHint)):
        expected = "None, an int, a Dim, Dim.AUTO, Dim.DYNAMIC or Dim.STATIC"
        raise TypeError(f"expected {expected} for {place} in dynamic_shapes, but got {reprlib.repr(spec)}")
    return isinstance(spec, Dim) or (isinstance(spec, DimHint) and spec.kind != "STATIC")


def _marked(example: Any) -> Varying:
    marks = getattr(example._impl, "dynamic_axes", {}) if isinstance(example, Tensor) else {}
    return {axis: Dim.DYNAMIC(*marks[axis]) for axis in sorted(marks)}


def _member_specs(members: Mapping[Any, Any], spec: Any, path: str) -> Mapping[Any, Any]:
    """Return the spec of each member of a container. It is given by key or in order, and may leave keys out."""
    if spec is None:
        return {}
    if isinstance(spec, tuple | list):
        if len(spec) != len(members):
            raise ValueError(f"dynamic_shapes has {counted(len(spec), 'item')} for {path}, not {len(members)}")
        return dict(zip(members, spec, strict=True))
    if not is_container(spec) or isinstance(spec, DimHint):
        raise TypeError(f"expected dynamic_shapes to be nested like {path}, but got {reprlib.repr(spec)}")
    if unknown := [key for key in children(spec) if key not in members]:
        raise ValueError(f"dynamic_shapes has the keys {unknown} for {path}, whose keys are {list(members)}")
    return children(spec)


def _with_varying_ints(example: Any, spec: Any, path: str, found: list[Varying]) -> Any:
    """Return an argument with its integers that vary marked. Add the axes of each of those, and of each tensor."""
    if isinstance(example, Tensor | np.ndarray | np.generic):
        shape = tuple(example.shape)
        specs = {} if spec is None else _axis_specs(shape, spec, path)
        found.append({axis: s for axis, s in specs.items() if _varies(shape[axis], s, f"{path}.shape[{axis}]")})
    elif is_container(example):
        members = children(example)
        specs = dict(_member_specs(members, spec, path))
        new = {key: _with_varying_ints(x, specs.get(key), f"{path}.{key}", found) for key, x in members.items()}
        return example if all(map(operator.is_, new.values(), members.values())) else with_children(example, new)
    elif type(example) is int and _varies(example, spec, path):
        found.append({0: spec})
        return VaryingInt(example)
    elif type(example) is not int and spec not in (None, Dim.STATIC):
        raise TypeError(f"only tensors and ints can vary, but {path} is {example!r}; pass it in a tensor")
    return example


def _without_star(function: Callable[..., Any], args: Sequence[Any], names: Sequence[str], spec: Any) -> Any:
    """PyTorch takes one item for all of a function's `*args`. Return a spec with an item for each argument."""
    try:
        parameters = inspect.signature(function.forward if isinstance(function, ModuleBase) else function).parameters
    except (TypeError, ValueError):
        return spec
    starred = [(place, p.name) for place, p in enumerate(parameters.values()) if p.kind is p.VAR_POSITIONAL]
    for place, name in starred:
        if isinstance(spec, Mapping) and name in spec and name not in names:
            rest = _member_specs(dict.fromkeys(names[place:]), spec[name], f"*{name}")
            return {**{key: item for key, item in spec.items() if key != name}, **rest}
        if isinstance(spec, tuple | list) and len(spec) == place + 1 and isinstance(last := spec[-1], tuple | list):
            has_one = len(args) == len(spec) and not is_container(args[-1])
            if len(args) > len(spec) or (has_one and len(last) == 1 and isinstance(last[0], Mapping | tuple | list)):
                return (*spec[:-1], *last)
    return spec


def varying_axes(
    function: Callable[..., Any], named: Sequence[tuple[Any, str]], examples: Sequence[Any], spec: Any
) -> tuple[list[Any], list[Varying]]:
    """Return the arguments with a `VaryingInt` for each integer that varies, and the axes of each input that do.

    `examples` are the tensors among the arguments. Without a spec, what `mark_dynamic` has marked on them varies.
    """
    args, names = [arg for arg, _ in named], [name for _, name in named]
    if spec is None:
        return args, list(map(_marked, examples))
    if not isinstance(spec, Mapping | tuple | list):
        raise TypeError(f"dynamic_shapes must be a tuple, or a dict by the arguments' names, but got {spec!r}")
    spec = _without_star(function, args, names, _with_own_dims(spec))
    specs = _member_specs(dict.fromkeys(names), spec or None, "the arguments")
    found: list[Varying] = []
    return [_with_varying_ints(arg, specs.get(name), name, found) for arg, name in named], found


class Root(NamedTuple):
    """What one symbol stands for: a `Dim` that is not derived, or a hint on the axis that `name` spells.

    Its `lowest` and `highest` also keep the Dims that derive from it within the limits of any size.
    """

    name: str
    dim: Dim | DimHint
    value: int
    lowest: int
    highest: int

    @property
    def has_min(self) -> bool:
        """Whether the model must hold down to `lowest`."""
        return isinstance(self.dim, Dim) and self.dim.min is not None

    @property
    def has_max(self) -> bool:
        """Whether the model must hold up to `highest`."""
        return isinstance(self.dim, Dim) and self.dim.max is not None


def _root(dim: Dim | DimHint, size: int, place: str) -> Root:
    root, factor, constant = (dim.root, dim.factor, dim.constant) if isinstance(dim, Dim) else (dim, 1, 0)
    if dim.min is not None and dim.min < 0:
        raise ValueError(f"{dim!r}, which is {place}, can be negative; raise its min")
    lowest = max(root.min or 0, -(constant // factor))
    highest = min(UNBOUNDED if root.max is None else root.max, UNBOUNDED, (UNBOUNDED - constant) // factor)
    value, remainder = divmod(size - constant, factor)
    if remainder or not lowest <= value <= highest:
        raise ValueError(f"{place} is {size} in the example, which {dim!r} cannot be")
    return Root(root.name if isinstance(root, Dim) else place, root, value, lowest, highest)


def _identifier(name: str, taken: Mapping[str, object]) -> str:
    """Return a name for a symbol of the IR. A user's is any text, and is kept only where people read it."""
    word = "_".join(re.findall("[A-Za-z0-9_]+", name))[:40]
    word = word if word.isidentifier() else f"s{word}"
    while word in taken or _RESERVED.fullmatch(word):
        word += "_"
    return word


def revised(dim: Any, place: str, advice: Mapping[str, Dim | int]) -> Any:
    """Return what becomes of a `Dim`, or of the hint or the int at a place, when some roots are replaced."""
    if isinstance(dim, Dim):
        return dim.factor * advice.get(dim.root.name, dim.root) + dim.constant
    return advice.get(place, dim) if isinstance(dim, DimHint) else dim


class VaryingInputs:
    """The inputs of an entry point in terms of `roots`, which are by the names of their symbols.

    `axes` are those of each input that vary.
    """

    def __init__(self, inputs: Sequence[tuple[str, Any]], varying: Sequence[Varying]) -> None:
        self._inputs, self.axes = inputs, varying
        self._examples = [(int(x),) if isinstance(x, VaryingInt) else tuple(x.shape) for _, x in inputs]
        # For each input and axis that varies: the key of its root, and what the user wrote.
        self._axes: dict[tuple[int, int], tuple[object, Dim | DimHint]] = {}
        roots: dict[object, tuple[Root, str]] = {}
        for number, axis, dim, place in self._places():
            root = _root(dim, self._examples[number][axis], place)
            key: object = root.name if isinstance(dim, Dim) else (number, axis)
            first, where = roots.setdefault(key, (root, place))
            if repr(first.dim) != repr(root.dim):
                raise ValueError(f"dynamic_shapes has two Dims of one name, {first.dim!r} and {root.dim!r}")
            if first.value != root.value:
                problem = f"is {first.value} by the example's {where}, but {root.value} by its {place}"
                raise ValueError(f"{root.dim!r} {problem}")
            lowest, highest = max(first.lowest, root.lowest), min(first.highest, root.highest)
            roots[key] = first._replace(lowest=lowest, highest=highest), where
            self._axes[number, axis] = key, dim
        self.roots: dict[str, Root] = {}
        self._symbols: dict[object, str] = {}
        # A trace solves for the newest symbols, which should be those of which the user has said least.
        order = {key: (not (r.has_min or r.has_max), isinstance(r.dim, DimHint)) for key, (r, _) in roots.items()}
        for key in sorted(order, key=order.__getitem__):
            root = roots[key][0]
            self._symbols[key] = _identifier(root.name, self.roots)
            self.roots[self._symbols[key]] = root

    def _places(self) -> Iterator[tuple[int, int, Dim | DimHint, str]]:
        for number, ((path, example), axes) in enumerate(zip(self._inputs, self.axes, strict=True)):
            for axis, dim in axes.items():
                yield number, axis, dim, path if isinstance(example, VaryingInt) else f"{path}.shape[{axis}]"

    def revised(self, advice: Mapping[str, Dim | int]) -> VaryingInputs:
        """Return the same inputs with some roots replaced."""
        varying: list[Varying] = [{} for _ in self._inputs]
        for number, axis, dim, place in self._places():
            if not isinstance(new := revised(dim, place, advice), int):
                varying[number][axis] = new
        return VaryingInputs(self._inputs, varying)

    def name_of(self, number: int, axis: int) -> str:
        """Return what the user calls an axis that varies."""
        key, dim = self._axes[number, axis]
        return printable(dim.name if isinstance(dim, Dim) else self.roots[self._symbols[key]].name)

    def declare(self, scope: SizeScope) -> list[Shape]:
        """Give a trace the symbols, and return the shape of each input in them."""
        sizes = {
            name: root.value if root.lowest == root.highest else scope.declare(name, *root[2:])
            for name, root in self.roots.items()
        }
        shapes = [list(shape) for shape in self._examples]
        for (number, axis), (key, dim) in self._axes.items():
            size = sizes[self._symbols[key]]
            shapes[number][axis] = dim.factor * size + dim.constant if isinstance(dim, Dim) else size
        return list(map(tuple, shapes))
