"""Entry points that are PyTorch's modules or exported programs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from gradkiln._core.dims import Dim
from gradkiln._core.pytorch import is_pytorch
from gradkiln._pytorch.exported.entry import from_torch
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.exported.signature import Input
from gradkiln._pytorch.exported.trees import unflatten
from gradkiln._pytorch.graph import Value
from gradkiln._tensor import Tensor
from gradkiln.aot._keywords import ByKeyword, plain_call
from gradkiln.aot._tracing import EntrySpec


def _exported_shapes(module: ImportedModule) -> dict[str, Any]:
    """Let all vary that did at export. The module's own checks then narrow each size to its range."""
    signature = module._model.signature
    sources = {root.source for root in signature.roots}

    def spec(leaf: Input) -> Any:
        sizes = [
            None if isinstance(size, int) else Dim(name) if name in sources else Dim.AUTO for name, size in leaf.sizes()
        ]
        return sizes if isinstance(leaf.declared, Value) else next(iter(sizes), None)

    leaves = list(map(spec, signature.inputs))
    return {name: unflatten(tree, leaves) for name, tree in signature.arguments.items()}


def _with_defaults(name: str, module: ImportedModule, args: Any, shapes: Any) -> tuple[Any, Any, Any]:
    """Fill in the examples and the sizes that a model was exported with."""
    args = module._model.example_arguments() if args is None else args
    if args is None:
        raise TypeError(f"the exported program for {name!r} has kept no example arguments, so give some")
    if shapes is None:
        exported = _exported_shapes(module)
        count = len(args) if isinstance(args, tuple | list) else 1
        given = args if isinstance(args, Mapping) else module._argument_names()[:count]
        shapes = {key: exported[key] for key in given if key in exported}
    return module, args, shapes


def _imported(program: Any) -> ImportedModule:
    module = from_torch(program)
    assert isinstance(module, ImportedModule)
    return module


class _Importer:
    """Imports the models of one export. What they share in PyTorch, they share afterwards."""

    def __init__(self) -> None:
        # By the `id` of PyTorch's tensor, which the user's model keeps alive.
        self._tensors: dict[int, Tensor] = {}

    def _sharing(self, module: ImportedModule, sources: Mapping[str, Any]) -> ImportedModule:
        for prefix, part in module.named_modules(remove_duplicate=False):
            for table in (part._parameters, part._buffers):
                for name, own in table.items():
                    if own is not None and (source := sources.get(f"{prefix}.{name}" if prefix else name)) is not None:
                        table[name] = self._tensors.setdefault(id(source), own)  # type: ignore[assignment]
        return module

    def _of_program(self, program: Any) -> ImportedModule:
        return self._sharing(_imported(program), {**program.constants, **program.state_dict})

    def _of_module(self, name: str, model: Any, *rest: Any) -> EntrySpec:
        from gradkiln._pytorch.reading.exported.varying import import_varying

        spec = EntrySpec.of(name, (model.forward, *rest))
        _, args, kwargs = plain_call(call := spec.function, spec.examples)
        axes = {id(example): dims for (_, example), dims in zip(spec.inputs, spec.varying.axes, strict=True)}
        sources = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        module = self._sharing(import_varying(model, args, kwargs, axes), dict(sources))
        return spec._replace(
            function=ByKeyword(module, call.names, call.fixed) if isinstance(call, ByKeyword) else module
        )

    def spec_of(self, name: str, given: Any) -> EntrySpec:
        """Check an entry point, and import its model if that is PyTorch's."""
        if isinstance(given, EntrySpec):
            return given
        given = (given, None) if is_pytorch(given, "export.ExportedProgram") else given
        if isinstance(given, tuple | list) and len(given) in (2, 3):
            model, args, shapes = (*given, None)[:3]
            if isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".pt2"):
                return EntrySpec.of(name, _with_defaults(name, _imported(model), args, shapes))
            if is_pytorch(model, "nn.Module"):
                return self._of_module(name, model, args, shapes)
            if is_pytorch(model, "export.ExportedProgram"):
                given = _with_defaults(name, self._of_program(model), args, shapes)
            elif isinstance(model, ImportedModule) and args is None:
                given = _with_defaults(name, model, args, shapes)
        return EntrySpec.of(name, given)


def entry_specs(entries: Mapping[str, Any]) -> list[EntrySpec]:
    """Return the entry points that the user has given, with a gradkiln module for each of PyTorch's models."""
    importer = _Importer()
    return [importer.spec_of(name, given) for name, given in entries.items()]
