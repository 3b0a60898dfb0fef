"""The inputs that a target is traced with: what `--input` describes, and examples for the sizes that vary."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import gradkiln as gk
from gradkiln.cli.errors import CommandError
from gradkiln.cli.keywords import is_constant, split_keyword
from gradkiln.cli.ranges import SizeRange, by_name, parse_range
from gradkiln.ir.types import DTYPES, Array, DType, TensorType, dtype_of

_DTYPE_NAMES = DTYPES | {dtype.name: dtype for dtype in DTYPES.values()}
_DTYPE_NAMES |= {name: getattr(gk, name) for name in ("float", "double", "half", "long", "int", "short")}
_DTYPE_NAMES |= {f"fp{bits}": DTYPES[f"f{bits}"] for bits in (16, 32, 64)}
_TYPE = re.compile(r"(?:\w+\.)?(\w+)\s*[\[(]([^\[\]()]*)[\])]")
_FIXED_SIZES = re.compile(r"\s*(?:[0-9]{1,12}\s*[,xX]\s*)*(?:[0-9]{1,12}\s*)?")
_LARGEST_INPUT = 1 << 32
# Sizes of a batch, of a sequence and of an image's side. The first are common in use, and so the best hints.
_USUAL = (4, 64, 224), (4, 64, 256), (2, 16, 64), (8, 8, 8), (2, 2, 2)
_BATCH, _LENGTH, _SIDE = range(3)
# A batch of plain rows is larger than one of sequences or images.
_ROWS = 32
_MOST_EXAMPLES = 32


class Input(NamedTuple):
    """One argument. A size is a number or a name. `elements` are those of a `file`, and it `decides` a shape or not.

    One that `is_number` is an int, whose value is its only size.
    """

    dtype: DType
    shape: tuple[int | str, ...]
    elements: Array | None = None
    decides: bool = False
    file: str | None = None
    keyword: str | None = None
    is_number: bool = False


def read_array(path: str) -> Array:
    """Return the array in a `.npy` file, in this machine's byte order."""
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
        dtype_of(array.dtype.newbyteorder("="))
    except (ValueError, TypeError, SyntaxError, OverflowError) as error:
        raise CommandError(f"cannot read {path} as a .npy file: {error}") from None
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _size(text: str) -> int | SizeRange:
    if re.fullmatch("[0-9]{1,12}", text):
        return int(text)
    if text in ("None", "_"):
        raise ValueError(f"every {text} would be the same size, so give each size that varies a name")
    found = SizeRange(text) if text.isidentifier() else parse_range(text)
    if not found.name.isidentifier():
        raise ValueError(f"the name {found.name!r} must be a word")
    return found


def _parse_input(spec: str) -> tuple[Input, list[SizeRange]]:
    """Read a `.npy` file, or a type such as `f32[n=1..64,784]`. Return the input, and the ranges that it mentions."""
    if spec.lower().endswith(".npy"):
        array = read_array(spec)
        return Input(dtype_of(array.dtype), array.shape, array, file=spec), []
    match = _TYPE.fullmatch(spec.strip())
    if not match or match[1].lower() not in _DTYPE_NAMES:
        valid = f"element types are {', '.join(DTYPES)}"
        raise CommandError(f"--input {spec!r} is not a type such as f32[8,784], or a .npy file; {valid}")
    is_fixed = _FIXED_SIZES.fullmatch(match[2])
    texts = re.findall("[0-9]+", match[2]) if is_fixed else match[2].strip().removesuffix(",").split(",")
    try:
        sizes = [_size(text.strip()) for text in texts]
    except ValueError as error:
        raise CommandError(f"--input {spec!r} is not a type such as f32[8,784] or f32[n=1..64,784]: {error}") from None
    shape = tuple(size if isinstance(size, int) else size.name for size in sizes)
    return Input(_DTYPE_NAMES[match[1].lower()], shape), [size for size in sizes if not isinstance(size, int)]


def _is_too_large(type: TensorType) -> bool:
    return math.prod(max(size, 1) for size in type.shape) * type.dtype.itemsize > _LARGEST_INPUT or len(type.shape) > 32


class Inputs(NamedTuple):
    """All the arguments, the range of each name in their shapes, and the options that are `constants`, by name.

    `nest` takes an item for each argument and then for each constant, and arranges them as the model takes them.
    """

    arguments: Sequence[Input] = ()
    ranges: Mapping[str, SizeRange] = {}
    constants: Mapping[str, Any] = {}
    nest: Callable[[Sequence[Any]], Any] = tuple

    def entry(self, sizes: Mapping[str, int]) -> tuple[Any, Any]:
        """Return the examples at some sizes, and their `dynamic_shapes`, as `aot.export` takes them."""
        shapes = self._dynamic_shapes()
        examples = self.nest([*self._examples(sizes), *self.constants.values()])
        return examples, shapes and self.nest([*shapes, *[None] * len(self.constants)])

    def _dynamic_shapes(self) -> tuple[Any, ...] | None:
        dims = {name: gk.aot.Dim(name, min=r.min, max=r.max) for name, r in self.ranges.items() if not r.is_fixed}
        axes = [
            {axis: dims[n] for axis, n in enumerate(x.shape) if n in dims and isinstance(n, str)}
            for x in self.arguments
        ]
        specs = (each.get(0) if x.is_number else each or None for x, each in zip(self.arguments, axes, strict=True))
        return tuple(specs) if dims else None

    def _types(self, sizes: Mapping[str, int]) -> list[TensorType]:
        shapes = (tuple(sizes[n] if isinstance(n, str) else n for n in x.shape) for x in self.arguments)
        return [TensorType(x.dtype, shape) for x, shape in zip(self.arguments, shapes, strict=True)]

    def _examples(self, sizes: Mapping[str, int]) -> tuple[Any, ...]:
        """Return the arguments at some sizes. One that decides a shape is a list, and so is fixed when compiled."""
        found: list[Any] = []
        for x, type in zip(self.arguments, self._types(sizes), strict=True):
            if x.is_number:
                found.append(type.shape[0])
                continue
            if x.elements is None and _is_too_large(type):
                raise CommandError(f"the input {type} is larger than {_LARGEST_INPUT >> 30} GiB or 32 dimensions")
            example = gk.from_numpy(np.zeros(type.shape, x.dtype.numpy) if x.elements is None else x.elements)
            found.append(example.tolist() if x.decides else example)
        return tuple(found)

    def _roles(self) -> dict[str, int]:
        """Guess from its place what each named size counts."""
        roles: dict[str, int] = {}
        for x in self.arguments:
            is_image = sum(isinstance(size, str) for size in x.shape[1:]) > 1 and len(x.shape) > 3
            for axis, size in enumerate(x.shape):
                if isinstance(size, str):
                    roles.setdefault(size, _BATCH if not axis else _SIDE if is_image else _LENGTH)
        return roles

    def _guesses(self) -> Iterator[dict[str, int]]:
        roles = self._roles()
        usual = [{name: sizes[role] for name, role in roles.items()} for sizes in _USUAL]
        first = {name: self.ranges[name].nearest(size) for name, size in usual[0].items()}
        # The mask of a decoder covers its past tokens and its new ones.
        lengths = [name for name, role in roles.items() if role == _LENGTH]
        totals = [{name: sum(first[n] for n in lengths if n != name)} for name in lengths if len(lengths) > 2]
        if set(roles.values()) == {_BATCH}:
            yield dict.fromkeys(roles, _ROWS)
        yield from (first | total for total in totals if "total" in next(iter(total)))
        yield from (self._with_sums(sizes) for sizes in usual)
        yield from (first | total for total in totals)
        yield from (self._with_sums(first | {name: 1}) for name in roles)
        yield self._with_sums(dict.fromkeys(roles, 1))
        yield {name: r.max or first[name] for name, r in self.ranges.items()}

    def _with_sums(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Give a size whose name is a sum, such as `past + 1`, that value."""
        sizes = {name: self._allowed(name, size) for name, size in sizes.items()}
        for name in sizes:
            terms = [term.strip() for term in name.split("+")]
            if all(term in sizes or re.fullmatch("[0-9]{1,12}", term) for term in terms):
                sizes[name] = sum(sizes[term] if term in sizes else int(term) for term in terms)
        return sizes

    def _allowed(self, name: str, size: int) -> int:
        example = self.ranges[name].example
        return self.ranges[name].nearest(size) if example is None else example

    def candidates(self) -> list[dict[str, int]]:
        """Return values for the named sizes, in the order in which to try them on a model. There is at least one."""
        found: list[dict[str, int]] = []
        for guess in itertools.islice(self._guesses(), _MOST_EXAMPLES):
            sizes = {name: self._allowed(name, size) for name, size in guess.items()}
            if sizes not in found:
                found.append(sizes)
        return [sizes for sizes in found if not any(map(_is_too_large, self._types(sizes)))] or found[:1]


def parse_inputs(specs: Sequence[str]) -> Inputs:
    """Read all that `--input` gives."""
    arguments, ranges, constants = [], [], {}
    named = list(map(split_keyword, specs))
    for keyword, spec in named:
        if keyword and sum(other == keyword for other, _ in named) > 1:
            raise CommandError(f"the input {keyword!r} is given twice")
        if keyword and is_constant(spec):
            constants[keyword] = ast.literal_eval(spec)
        else:
            argument, mentioned = _parse_input(spec)
            arguments.append(argument._replace(keyword=keyword))
            ranges += mentioned
    return Inputs(arguments, by_name(ranges), constants)
