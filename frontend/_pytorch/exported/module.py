"""The module that a PyTorch model becomes. A trace watches this file, so it only finds the weights and the mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from gradkiln._ops.creation import empty
from gradkiln._pytorch.exported.model import Model
from gradkiln._pytorch.exported.program import Slot
from gradkiln._tensor import Tensor
from gradkiln.nn._modules import quantized
from gradkiln.nn._modules.containers import ModuleList
from gradkiln.nn._modules.module import Module

_AGAIN = "change the PyTorch model, and import it again"


class _Container(Module):
    """Finds its members as a `Sequential`, a `ModuleDict` or a `ParameterList` does, any of which it may stand for."""

    def __getitem__(self, key: int | slice | str) -> Any:
        members: dict[str, Any] = self._modules or self._parameters
        if isinstance(key, str):
            return members[key]
        found = list(members.values())[key]
        return ModuleList(found) if isinstance(key, slice) and self._modules else found


class Part(_Container):
    """Holds the weights of a submodule. Its code has become part of the whole model's graph."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"a part of an imported model is never called, so it takes no calls or hooks; {_AGAIN}"
        )

    forward = register_forward_hook = register_forward_pre_hook = register_full_backward_hook = _refuse


class Parts(Part):
    """A part whose children are numbered, as those of a `ModuleList` or a `Sequential` are."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())


class ImportedModule(_Container):
    """What `from_torch` returns. `constants` are the tensors of the model that are neither parameters nor buffers."""

    def __init__(self, model: Model, tensors: Mapping[Slot, Tensor]) -> None:
        super().__init__()
        self._model = model
        self._constants: dict[str, Tensor] = {}
        # The tables are filled directly, since one of the model's names may also be that of a method.
        parts: list[Module] = [self]
        for place in model.places:
            new = parts[place.same_as] if place.same_as else Parts() if place.is_numbered else Part()
            parts[place.parent]._modules[place.name] = new
            parts.append(new)
        for part, flag in zip(parts, model.first_mode, strict=True):
            part.training = flag
        for slot, tensor in tensors.items():
            vars(parts[slot.part])[slot.table][slot.name] = tensor
            if slot.path in model.transient:
                parts[slot.part]._transient_buffers |= {slot.name}

    def _argument_names(self) -> Sequence[str]:
        return self._model.signature.positional

    def extra_repr(self) -> str:
        """Show the arguments."""
        return f"forward({', '.join(self._model.signature.arguments)})"

    def train(self, mode: bool = True) -> Self:
        """Switch the mode, or raise if the model has no graph for the new one."""
        flags = self._model.switches[bool(mode)]
        self._model.program_for(flags)
        super().train(mode)
        for part, flag in zip(self._parts(), flags, strict=True):
            part.training = flag
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the tensors to another device. The graph's dtypes are fixed."""
        tensors = [*self.parameters(), *quantized.other_buffers(self), *self._constants.values()]
        decoded = [how.dtype for part in self.modules() for how in quantized.encodings_of(part).values()]
        for dtype in dict.fromkeys([*(tensor.dtype for tensor in tensors), *decoded]):
            if (new := fn(empty(0, dtype=dtype)).dtype) is not dtype:
                raise NotImplementedError(
                    f"cannot convert an imported model from {dtype.name} to {new.name}, since its graph has fixed "
                    "dtypes; convert the PyTorch model, and import it again"
                )
        for constant in self._constants.values():
            constant.data = fn(constant.data)
        return super()._apply(fn, recurse)

    def _parts(self) -> list[Module]:
        parts: list[Module] = [self]
        for parent, name, path, _, _ in self._model.places:
            part = parts[parent]._modules.get(name)
            if not isinstance(part, Part):
                raise RuntimeError(f"the imported model's graph cannot follow the replacement of {path}; {_AGAIN}")
            parts.append(part)
        return parts

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments with which the PyTorch model was exported, and return what it does."""
        parts = self._parts()
        program = self._model.program_for(tuple([part.training for part in parts]))
        weights = []
        for slots, _ in program.weights:
            first, *tied = [getattr(parts[part], table).get(name) for _, part, table, name in slots]
            weight = first
            if first is None:
                first, *tied = [quantized.identity(parts[slot.part], slot.name) for slot in slots]
                weight = quantized.decoded(parts[slots[0].part], slots[0].name)
            if tied and any(other is not first for other in tied):
                paths = " and ".join(slot.path for slot in slots)
                raise RuntimeError(f"{paths} were exported as one tensor, but are no longer tied; {_AGAIN}")
            weights.append(weight)
        return program.run(weights, args, kwargs)
