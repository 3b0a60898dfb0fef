"""Loads a state dict into the places where modules keep their tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gradkiln._core.grad_mode import no_grad
from gradkiln._tensor import Tensor
from gradkiln.nn.parameter import Parameter


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Reported(NamedTuple):
    """What hooks have found wrong."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    errors: list[str]


class Slot(NamedTuple):
    """An entry of a module's table of parameters or buffers. Codes would mean other numbers in another dtype."""

    table: dict[str, Any]
    name: str
    is_optional: bool
    holds_codes: bool


def _misfit(key: str, slot: Slot, given: object, assign: bool) -> str | None:
    own = slot.table[slot.name]
    if not isinstance(given, Tensor):
        return f"{key} is a {type(given).__name__}, not a Tensor"
    if slot.holds_codes and given.dtype is not own.dtype:
        return f"{key} is {given.dtype.name}, not {own.dtype.name}; quantise both modules with the same scheme"
    if given.shape != own.shape:
        return f"size mismatch for {key}: got {list(given.shape)}, expected {list(own.shape)}"
    if assign and own.requires_grad and not given.dtype.is_floating_point:
        return f"{key} requires grad, which a tensor of {given.dtype.name} cannot"
    return None


def _adopted(own: Tensor, given: Tensor) -> Tensor:
    if not isinstance(own, Parameter):
        return given
    return (given if isinstance(given, Parameter) else Parameter(given, False)).requires_grad_(own.requires_grad)


def load(
    owner: str, slots: Mapping[str, Slot], state: Mapping[str, Tensor], strict: bool, assign: bool, reported: Reported
) -> IncompatibleKeys:
    """Fill the slots from `state`, or raise with every problem and change nothing."""
    missing = [key for key, slot in slots.items() if key not in state and not slot.is_optional]
    unexpected = [key for key in state if key not in slots]
    keys = IncompatibleKeys(reported.missing_keys + missing, reported.unexpected_keys + unexpected)
    problems = [f"{kind}: {', '.join(names)}" for kind, names in keys._asdict().items() if strict and names]
    shared = [(key, slot) for key, slot in slots.items() if key in state]
    problems += filter(None, (_misfit(key, slot, state[key], assign) for key, slot in shared))
    problems += reported.errors
    if problems:
        raise RuntimeError(f"cannot load the state of {owner}:\n  " + "\n  ".join(problems))
    with no_grad():
        for key, (table, name, *_) in shared:
            if assign:
                table[name] = _adopted(table[name], state[key])
            else:
                table[name].copy_(state[key])
    return keys
