"""Names for the state of a program: those of `state_dict()` where there are any, or else the path to the tensor."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._tensor import Tensor
from gradkiln.aot._tracing import TracedCall
from gradkiln.ir.printer import printable
from gradkiln.nn._modules.module import Module
from gradkiln.optim import Optimizer
from gradkiln.runtime.artifact.container import RESERVED_NAMES


def _tensors_of(module: Module) -> list[tuple[str, Tensor]]:
    return [*Module.named_parameters(module, "", True, False), *Module.named_buffers(module, "", True, False)]


def _outermost(refs: Sequence[Ref]) -> list[Ref]:
    """Return the modules that have tensors and are no other's child."""
    modules = {id(vars(r.obj)): r for r in reversed(refs) if isinstance(r.obj, Module) and "_modules" in vars(r.obj)}
    inner = {id(vars(child)) for ref in modules.values() for child in Module.children(ref.obj)}
    found = [ref for key, ref in reversed(modules.items()) if key not in inner and _tensors_of(ref.obj)]
    # Each import of a PyTorch model, or of a part of it, has modules of its own around the tensors that they share.
    seen: set[int] = set()
    for ref in sorted(found, key=lambda ref: -len(_tensors_of(ref.obj))):
        own = {id(tensor) for _, tensor in _tensors_of(ref.obj)}
        if isinstance(ref.obj, ImportedModule) and own <= seen:
            found.remove(ref)
        seen |= own
    return found


class StateNames:
    """Names the tensors and the optimizers' tables that the traces have reached."""

    def __init__(self, calls: Sequence[TracedCall]) -> None:
        self._refs: dict[int, Ref] = {}
        for call in calls:
            for key, ref in call.trace.state.refs.items():
                self._refs.setdefault(key, ref)
        self._known = defaultdict[int, list[str]](list)
        self._taken = set(RESERVED_NAMES)
        # The parameter groups of every optimizer, in order.
        self.groups: list[dict[str, Any]] = []
        modules = _outermost(list(self._refs.values()))
        # A loss that has only buffers does not change what a model's tensors are called.
        models = [ref for ref in modules if list(Module.parameters(ref.obj))] or modules
        for ref in modules:
            for name, tensor in _tensors_of(ref.obj):
                self._known[id(tensor)].append(name if models == [ref] else f"{ref.via}.{name}")
        # The names of all parameters and buffers, used or not.
        self.in_modules = [name for names in self._known.values() for name in names]
        optimizers = [ref for ref in self._refs.values() if isinstance(ref.obj, Optimizer)]
        for ref in optimizers:
            self._name_optimizer_state(ref.obj, "optimizer" if len(optimizers) == 1 else ref.via)
        for call in calls:
            for shadow in call.trace.shadows.values():
                if shadow.reads_grad:
                    self._known[id(shadow.tensor._impl.grad)] = [f"grad.{self.of(shadow.tensor)[0]}"]

    def _name_optimizer_state(self, optimizer: Optimizer, stem: str) -> None:
        for number, group in enumerate(optimizer.param_groups):
            self._known[id(group)] = [f"{stem}.param_groups.{number}"]
            if all(group is not other for other in self.groups):
                self.groups.append(group)
        for param, entries in optimizer.state.items():
            if id(param) in self._refs and isinstance(entries, dict):
                self._known[id(entries)] = [f"{stem}.state.{self.of(param)[0]}"]
        for table in (*optimizer.param_groups, *optimizer.state.values()):
            if id(table) not in self._known:
                continue
            for key, value in dict.items(table):
                if isinstance(value, Tensor) and id(value) not in self._known:
                    self._known[id(value)] = [f"{self.of(table)[0]}.{key}"]

    def of(self, obj: object) -> list[str]:
        """Return what a tensor or a parameter group is called. Tied weights have several names."""
        if id(obj) in self._known:
            return self._known[id(obj)]
        return [str(getattr(obj, "__dict__", {}).get("name") or self._refs[id(obj)].path)]

    def claim(self, name: str) -> str:
        """Return a name like `name` that nothing else has."""
        name = printable(name)
        free = name
        numbers = itertools.count(2)
        while free in self._taken:
            free = f"{name}#{next(numbers)}"
        self._taken.add(free)
        return free
