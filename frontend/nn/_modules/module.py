"""The base class of layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from gradkiln._core.grad_mode import no_grad
from gradkiln._ops.creation import empty
from gradkiln._ops.history import clear_grads
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, F64
from gradkiln.nn.parameter import Parameter

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """A tree of parameters, buffers and submodules with a `forward` method, as in PyTorch."""

    def __init__(self) -> None:
        self.training = True
        self._parameters: dict[str, Parameter | None] = {}
        self._buffers: dict[str, Tensor | None] = {}
        self._modules: dict[str, Any] = {}
        self._transient_buffers: frozenset[str] = frozenset()

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`."""
        return self.forward(*args, **kwargs)

    def _registry_of(self, name: str) -> dict[str, Any] | None:
        return next((found for key in _REGISTRIES if name in (found := vars(self).get(key, {}))), None)

    def _register(self, registry: str, name: str, value: Any, kind: type, *, replace: bool = False) -> None:
        if registry not in vars(self):
            raise AttributeError(f"cannot assign {name!r} before Module.__init__() is called")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"cannot assign {type(value).__name__} as {name!r}: expected a {kind.__name__} or None")
        if not name or "." in name:
            raise KeyError(f"the name {name!r} must not be empty or contain '.'")
        if isinstance(value, Parameter) and not value.is_leaf:
            raise ValueError(f"cannot assign a tensor that is not a leaf as parameter {name!r}")
        entries = vars(self)[registry]
        if name not in entries:
            if not replace and hasattr(self, name):
                raise KeyError(f"attribute {name!r} already exists")
            (self._registry_of(name) or vars(self)).pop(name, None)
        entries[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or a place for one."""
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. Only `persistent` buffers appear in `state_dict()`."""
        self._register("_buffers", name, tensor, Tensor)
        if persistent == (name in self._transient_buffers):
            self._transient_buffers ^= {name}

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._register("_modules", name, module, Module)

    def __getattr__(self, name: str) -> Any:
        registry = self._registry_of(name)
        if registry is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return registry[name]

    def __setattr__(self, name: str, value: Any) -> None:
        for registry, kind in (("_parameters", Parameter), ("_modules", Module)):
            if isinstance(value, kind) or name in vars(self).get(registry, ()):
                return self._register(registry, name, value, kind, replace=True)
        if name in vars(self).get("_buffers", ()):
            return self._register("_buffers", name, value, Tensor)
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        registry = self._registry_of(name)
        if registry is None:
            super().__delattr__(name)
        else:
            del registry[name]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield each direct submodule once, with its name."""
        seen = {id(None)}
        for name, module in self._modules.items():
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Yield this module and all below it, with their paths."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, module in self._modules.items():
                if module is not None:
                    yield from module.named_modules(memo, _join(prefix, name), remove_duplicate)

    def _named_tensors(self, registry: str, prefix: str, recurse: bool, once: bool) -> Iterator[tuple[str, Any]]:
        seen: set[int] = set()
        for path, module in self.named_modules(None, prefix, once) if recurse else [(prefix, self)]:
            for name, tensor in vars(module)[registry].items():
                if tensor is not None and not (once and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their paths; a tied one comes once."""
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers with their paths."""
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """Yield each direct submodule once."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """Yield this module and all below it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield each parameter once."""
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield each buffer once."""
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers by path. They share the module's memory."""
        return OrderedDict(
            (prefix + _join(path, name), tensor if keep_vars else tensor.detach())
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and (name in module._parameters or name not in module._transient_buffers)
        )

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Copy values in. Every key and shape is checked before anything changes."""
        own = self.state_dict(keep_vars=True)
        keys = IncompatibleKeys([k for k in own if k not in state_dict], [k for k in state_dict if k not in own])
        problems = [f"{kind}: {', '.join(names)}" for kind, names in keys._asdict().items() if strict and names]
        shared = [key for key in own if key in state_dict]
        for key in shared:
            given = state_dict[key]
            if not isinstance(given, Tensor):
                problems.append(f"{key} is a {type(given).__name__}, not a Tensor")
            elif given.shape != own[key].shape:
                problems.append(f"size mismatch for {key}: got {list(given.shape)}, expected {list(own[key].shape)}")
        if problems:
            raise RuntimeError(f"cannot load the state of {type(self).__name__}:\n  " + "\n  ".join(problems))
        with no_grad():
            for key in shared:
                own[key].copy_(state_dict[key])
        return keys

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every submodule, children first, and then on this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it into training mode, or take them out of it."""
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leave training mode."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or else fill the existing ones with zeros.

        The two differ: optimizers skip a parameter whose gradient is None, but apply momentum and weight decay to one
        whose gradient is zero.
        """
        clear_grads(self.parameters(), set_to_none)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert the floating-point parameters, gradients and buffers in place; takes what `Tensor.to` does."""
        if not empty(0).to(*args, **kwargs).dtype.is_floating_point:
            raise TypeError("Module.to only accepts floating-point dtypes")
        for tensor in (*self.parameters(), *self.buffers()):
            for part in (tensor, tensor.grad):
                if part is not None and part.dtype.is_floating_point:
                    data = part.data
                    if (converted := data.to(*args, **kwargs)) is not data:
                        part.data = converted
        return self

    def float(self) -> Self:
        """Convert to float32."""
        return self.to(F32)

    def double(self) -> Self:
        """Convert to float64."""
        return self.to(F64)

    def extra_repr(self) -> str:
        """Return the settings to show in `repr`."""
        return ""

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *(f"({name}): {child!r}" for name, child in self._modules.items())]
        body = "\n".join(lines)
        if self._modules:
            body = "\n" + textwrap.indent(body, "  ") + "\n"
        return f"{type(self).__name__}({body})"
