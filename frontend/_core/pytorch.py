"""Recognises PyTorch's objects, and says what to do with them. There are none unless the user has imported it."""

from __future__ import annotations

import sys
import warnings
from typing import Any

# PyTorch's classes, each before its bases, with what one is called and what to do about it.
_ADVICE = {
    "nn.Parameter": (
        "parameter",
        "convert its module with gradkiln.from_torch(), or itself with gradkiln.nn.Parameter(gradkiln.tensor(p))",
    ),
    "Tensor": ("tensor", "copy it with gradkiln.tensor(x), or share its memory with gradkiln.as_tensor(x.detach())"),
    "nn.Module": (
        "module",
        'convert it with gradkiln.from_torch(module, args), or use torch.compile(module, backend="gradkiln")',
    ),
    "export.ExportedProgram": ("exported program", "convert it with gradkiln.from_torch(program)"),
    "optim.Optimizer": ("optimizer", "use one of gradkiln.optim, which can load this one's state_dict()"),
    "dtype": ("dtype", "use gradkiln's of the same name, such as gradkiln.float32"),
    "Generator": ("generator", "use a gradkiln.Generator"),
    "memory_format": ("memory format", "use gradkiln's of the same name"),
}


def is_pytorch(value: object, name: str = "Tensor") -> bool:
    """Whether `value` is an instance of the class `torch.<name>`."""
    cls: object = sys.modules.get("torch")
    if cls is None:
        return False
    for part in name.split("."):
        cls = getattr(cls, part, None)
    return isinstance(cls, type) and issubclass(type(value), cls)


def _advice_on(value: object) -> str | None:
    if "torch" in sys.modules:
        for name, (noun, advice) in _ADVICE.items():
            if is_pytorch(value, name):
                return f"a PyTorch {noun}; {advice}"
    return None


def kind_of(value: object) -> str:
    """Return the end of "expected ..., but got": the value's class or, if it is PyTorch's, how to convert it."""
    return _advice_on(value) or type(value).__name__


def refuse_pytorch(value: object, what: str) -> None:
    """Raise if `value`, which the message calls `what`, is one of PyTorch's objects."""
    if advice := _advice_on(value):
        raise TypeError(f"{what} is {advice}")


def warn_if_unregistered(value: object, name: str) -> None:
    """Warn of a module's attribute that looks like a submodule or a parameter, but is PyTorch's."""
    if is_pytorch(value, "nn.Module") or is_pytorch(value, "nn.Parameter"):
        problem = f"parameters(), state_dict() and train() leave out {name!r}, which is {kind_of(value)}"
        warnings.warn(problem, stacklevel=3)


def call_in_pytorch(_: type, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    """Let a function of PyTorch's do what it can with gradkiln's tensors, and explain a refusal."""
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        try:
            return function(*args, **kwargs or {})
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"PyTorch's {getattr(function, '__name__', function)} was given a gradkiln tensor; convert that with "
                "torch.from_dlpack(x.detach()), or a PyTorch module with gradkiln.from_torch(module, args)"
            ) from error
