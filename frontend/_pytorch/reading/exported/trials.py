"""Runs a model in PyTorch, on real data, to learn what its export does not tell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from gradkiln._pytorch.exported.signature import Signature
from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Symbol, Value
from gradkiln._pytorch.reading.exported.isolation import Generators, numbers_of, quietly, restored
from gradkiln._pytorch.reading.exported.programs import examples_of
from gradkiln._pytorch.reading.exported.results import exportable

_Copier = Callable[[Any], Any]


def _telling(example: Any) -> Any:
    """An example of all zeros, as the command line makes, would hide most differences."""
    if not isinstance(example, torch.Tensor) or not example.numel() or (example != example.flatten()[0]).any():
        return example
    if example.is_floating_point():
        return torch.empty_like(example).uniform_(0.25, 1, generator=torch.Generator().manual_seed(example.numel()))
    return example if example.any() else torch.ones_like(example)


def _is_close(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and bool(a == b or (a != a and b != b))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return bool(torch.equal(a, b))
    # Two ways to one result differ in rounding. The scale is not the largest element, which may be a mask's.
    ordinary = a[a.isfinite() & (a != 0)]
    tolerance, scale = torch.finfo(a.dtype).eps ** 0.5, ordinary.abs().median().item() if len(ordinary) else 0
    return bool(torch.allclose(a, b, tolerance, tolerance * scale, equal_nan=True))


class Trial:
    """Runs a module and its program on corners of the examples, and leaves both as they were.

    `usual` has the values of the symbols in the examples.
    """

    def __init__(self, module: Any, program: Any, signature: Signature) -> None:
        examples = examples_of(program) or []
        self._module, self._program, self.signature = module, program, signature
        self._examples = list(map(_telling, examples))
        sizes = signature.sizes_of(examples)
        self.usual = {root.symbol: root.solve(sizes[root.source]) for root in signature.roots}

    @functools.cached_property
    def _parameters(self) -> dict[int, Any]:
        """These are large and seldom written, so all runs share one copy."""
        return {id(p): torch.nn.Parameter(p.detach().clone(), p.requires_grad) for p in self._module.parameters()}

    def _arguments(self, symbols: Mapping[Symbol, int]) -> Iterator[Any]:
        for leaf, example in zip(self.signature.inputs, self._examples, strict=True):
            sizes = [value_of(size, symbols) for _, size in leaf.sizes()]
            if isinstance(leaf.declared, Value):
                yield example[tuple(map(slice, sizes))].clone()
            else:
                yield sizes[0] if sizes else example

    def _run_module(self, leaves: list[Any], copy: _Copier) -> Any:
        with restored(self._module, copy):
            return exportable(self._call(leaves))

    def _call(self, leaves: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, self._program.call_spec.in_spec)
        with torch.compiler.set_stance("force_eager"):
            return self._module(*args, **kwargs)

    def _run_program(self, leaves: list[Any], copy: _Copier) -> Any:
        held, given = {**self._program.constants, **self._program.state_dict}, iter(leaves)
        specs = self._program.graph_signature.input_specs
        inputs = [next(given) if spec.kind is InputKind.USER_INPUT else copy(held[spec.target]) for spec in specs]
        return self._program.graph_module(*inputs)

    def _outcome(self, run: Callable[[list[Any], _Copier], Any], symbols: Mapping[Symbol, int]) -> list[Any] | str:
        """Return the results and the arguments, which may have been written, or else an error's text."""
        copies, generators = dict(self._parameters), Generators()

        def copy(source: Any) -> Any:
            return copies[id(source)] if id(source) in copies else copies.setdefault(id(source), source.clone())

        try:
            # The fused attention does not check that there are as many keys as values, and export may not tie the two.
            with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]), sdpa_kernel(SDPBackend.MATH):
                leaves = list(self._arguments(symbols))
                return [*pytree.tree_leaves(run(leaves, copy)), *leaves]
        except Exception as error:
            return repr(error)
        finally:
            generators.rewind()

    def difference(self, symbols: Mapping[Symbol, int]) -> str | None:
        """Say how the module differs from the program at some sizes, if it does."""
        expected, found = (self._outcome(run, symbols) for run in (self._run_module, self._run_program))
        if isinstance(expected, str):
            return None if isinstance(found, str) else f"the PyTorch model raises {expected}"
        if isinstance(found, str) or len(found) != len(expected) or not all(map(_is_close, expected, found)):
            return "the PyTorch model does something else, which torch.export has not recorded"
        return None

    def counter(self) -> str | None:
        """Return an attribute that is a number and that a second call changes, as it does a count of steps."""
        states: list[dict[str, str]] = []

        def twice(leaves: list[Any], copy: _Copier) -> None:
            with restored(self._module, copy):
                for _ in range(2):
                    self._call(leaves)
                    states.append(numbers_of(self._module))

        self._outcome(twice, self.usual)
        return next((path for state in states for path in state if state[path] != states[0].get(path)), None)
