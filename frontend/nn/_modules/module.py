"""The base class of layers and models."""

from __future__ import annotations

import builtins
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from gradkiln._core.frames import shorten_traceback
from gradkiln._core.modes import modes
from gradkiln._core.modules import ModuleBase
from gradkiln._core.pytorch import refuse_pytorch, warn_if_unregistered
from gradkiln._ops.creation import adopt, empty
from gradkiln._ops.history import RemovableHandle, clear_grads
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BF16, F16, F32, F64, DType
from gradkiln.nn._modules import quantized
from gradkiln.nn._modules.hooks import Hook, call_with_hooks
from gradkiln.nn._modules.loading import IncompatibleKeys, Reported, Slot, load
from gradkiln.nn.parameter import Parameter

_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Methods by which PyTorch lets a module change its saved state.
_CUSTOM_STATE = ("get_extra_state", "set_extra_state", "_save_to_state_dict", "_load_from_state_dict")


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module(ModuleBase):
    """A tree of parameters, buffers and submodules with a `forward` method, as in PyTorch."""

    # Buffers that a state dict may lack, even when it is loaded strictly.
    _OPTIONAL_STATE: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.training = True
        self._parameters: dict[str, Parameter | None] = {}
        self._buffers: dict[str, Tensor | None] = {}
        self._modules: dict[str, Any] = {}
        self._transient_buffers: frozenset[str] = frozenset()
        # One table for all kinds, because each attribute costs every compiled call a check.
        self._call_hooks: dict[object, Hook] = {}

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, with any hooks around it."""
        if locator := modes.locator:
            outer = locator.module
            locator.module = locator.path_of(self)
        try:
            if self._call_hooks:
                return call_with_hooks(self, self.forward, self._call_hooks.values(), args, kwargs)
            return self.forward(*args, **kwargs)
        except Exception as error:
            # The layer's frames are cut from the traceback, so a note names it.
            if shorten_traceback(error) and not self._modules and not hasattr(error, "__notes__"):
                error.add_note(f"in the layer {self!r}")
            raise
        finally:
            if locator:
                locator.module = outer

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. What it returns, unless None, replaces the arguments.

        `with_kwargs` makes that `hook(module, args, kwargs)`, which returns None or both.
        """
        return RemovableHandle(self._call_hooks, Hook(hook, "before", prepend, with_kwargs))

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. What it returns, unless None, replaces the output.

        `with_kwargs` puts `kwargs` before the output. With `always_call`, it runs even if the call fails.
        """
        return RemovableHandle(self._call_hooks, Hook(hook, "after", prepend, with_kwargs, always_call))

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` in backward. What it returns replaces `grad_input`."""
        return RemovableHandle(self._call_hooks, Hook(hook, "backward", prepend))

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, ...)` before loading. It may change that copy of the state."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        """PyTorch's older form, which programs call."""
        return RemovableHandle(
            vars(self).setdefault("_load_hooks", {}), Hook(hook, "load", False, with_module=with_module)
        )

    def _registry_of(self, name: str) -> dict[str, Any] | None:
        for key in _REGISTRIES:
            registry: dict[str, Any] = vars(self).get(key, {})
            if name in registry:
                return registry
        return None

    def _register(self, registry: str, name: str, value: Any, kind: builtins.type, *, replace: bool = False) -> None:
        if registry not in vars(self):
            raise AttributeError(f"cannot assign {name!r} before Module.__init__() is called")
        if value is not None and not isinstance(value, kind):
            refuse_pytorch(value, f"the value for {name!r}")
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
        elif entries[name] is None:
            quantized.discard(self, name)
        entries[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or a place for one."""
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. Only `persistent` buffers appear in `state_dict()`."""
        self._register("_buffers", name, tensor, Tensor)
        is_transient = name in self._transient_buffers
        if persistent and is_transient:
            self._transient_buffers -= {name}
        elif not persistent and not is_transient:
            self._transient_buffers |= {name}

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._register("_modules", name, module, Module)

    register_module = add_module

    def _member(self, target: str, registry: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        found = getattr(owner, name)
        if name not in vars(owner)[registry] or (found is None and registry != "_buffers"):
            raise AttributeError(f"{target!r} is not among the {registry[1:]} of {type(self).__name__}")
        return found

    def get_submodule(self, target: str) -> Module:
        """Return the module at a dotted path; the empty path names this one."""
        module: Module = self._member(target, "_modules") if target else self
        return module

    def get_parameter(self, target: str) -> Parameter:
        """Return the parameter at a dotted path."""
        parameter: Parameter = self._member(target, "_parameters")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        """Return the buffer at a dotted path."""
        buffer: Tensor = self._member(target, "_buffers")
        return buffer

    def __dir__(self) -> list[str]:
        names = {*super().__dir__(), *self._parameters, *self._buffers, *self._modules}
        return sorted(name for name in names if not name[0].isdigit())

    def __getattr__(self, name: str) -> Any:
        registry = self._registry_of(name)
        if registry is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = registry[name]
        return quantized.decoded(self, name) if found is None else found

    def __setattr__(self, name: str, value: Any) -> None:
        for registry, kind in (("_parameters", Parameter), ("_modules", Module)):
            if isinstance(value, kind) or name in vars(self).get(registry, ()):
                return self._register(registry, name, value, kind, replace=True)
        if name in vars(self).get("_buffers", ()):
            return self._register("_buffers", name, value, Tensor)
        warn_if_unregistered(value, name)
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        registry = self._registry_of(name)
        if registry is None:
            super().__delattr__(name)
        else:
            quantized.discard(self, name)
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

    def _own_state(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name of each parameter and persistent buffer of this very module, with the table that holds it."""
        for method in _CUSTOM_STATE:
            if hasattr(self, method):
                raise NotImplementedError(f"{type(self).__name__}.{method} is not supported; keep state in buffers")
        for name, tensor in self._parameters.items():
            if tensor is not None:
                yield name, self._parameters
        for name, buffer in self._buffers.items():
            if buffer is not None and name not in self._transient_buffers:
                yield name, self._buffers

    def state_dict(
        self, *, destination: dict[str, Tensor] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers by path, in `destination` if given. They share memory."""
        state = OrderedDict() if destination is None else destination
        for name, table in self._own_state():
            state[prefix + name] = table[name] if keep_vars else table[name].detach()
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in, or with `assign` adopt the tensors, which may be PyTorch's. An error changes nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a state dict must be a mapping, but got {type(state_dict).__name__}")
        state = OrderedDict((key, adopt(value)) for key, value in state_dict.items())
        reported = Reported([], [], [])
        for path, module in self.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            for hook in list(vars(module).get("_load_hooks", {}).values()):
                leading = [module] if hook.with_module else []
                hook.function(*leading, state, prefix, {}, strict, *reported)
        slots = {
            _join(path, name): Slot(table, name, name in module._OPTIONAL_STATE, quantized.holds_codes(module, name))
            for path, module in self.named_modules(remove_duplicate=False)
            for name, table in module._own_state()
        }
        return load(type(self).__name__, slots, state, strict, assign, reported)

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
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or else fill the existing ones with zeros.

        The two differ: optimizers skip a parameter whose gradient is None, but apply momentum and weight decay to one
        whose gradient is zero.
        """
        clear_grads(self.parameters(), set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert parameters, gradients and buffers. Programs override PyTorch's method of this name."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        quantized.convert(self, fn)
        for tensor in (*self.parameters(recurse=False), *quantized.other_buffers(self, recurse=False)):
            for part in (tensor, tensor.grad):
                if part is not None:
                    data = part.data
                    if (converted := fn(data)) is not data:
                        part.data = converted
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move parameters, gradients and buffers in place, and convert the floats; takes what `Tensor.to` does."""
        if not empty(0).to(*args, **kwargs).dtype.is_floating_point:
            raise TypeError("Module.to only accepts floating-point dtypes")

        def convert(data: Tensor) -> Tensor:
            if data.dtype.is_floating_point:
                return data.to(*args, **kwargs)
            return data.to(empty(0, device=data.device).to(*args, **kwargs).device)

        return self._apply(convert)

    def type(self, dst_type: DType) -> Self:
        """Convert every parameter, gradient and buffer in place, integers too."""
        return self._apply(lambda data: data.to(dtype=dst_type))

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        """Move to the CUDA device."""
        return self.to("cuda" if device is None else device)

    def bfloat16(self) -> Self:
        """Convert to bfloat16."""
        return self.to(BF16)

    def half(self) -> Self:
        """Convert to float16."""
        return self.to(F16)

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
        lines = self.extra_repr().splitlines()
        lines += [f"({name}): {how.scheme}{list(how.shape)}" for name, how in quantized.encodings_of(self).items()]
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = "\n".join(lines)
        if self._modules or len(lines) > 1:
            body = "\n" + textwrap.indent(body, "  ") + "\n"
        return f"{type(self).__name__}({body})"
