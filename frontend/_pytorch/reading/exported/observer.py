"""Watches the calls that a model makes while it is exported, for those that export would drop or cannot follow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

_DATA: Any = torch.Tensor.data
# No model chooses this one.
_MARKER_SEED = 0x6B696C6E_5EED


def _without_history(x: Any) -> Any:
    return x.detach() if x.is_floating_point() and not x.is_inference() else x


class Observer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`hook` describes a hook that the model has put on a tensor, and `has_seeded` tells if it seeded PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.hook: str | None = None
        self.has_seeded = False
        # The results of `rand` and of its comparison with 0, while no other op has come since.
        self._uniform = self._false = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calls within, under a seed that shows whether the model sets its own."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_MARKER_SEED)
            with self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seeded |= torch.default_generator.initial_seed() != _MARKER_SEED
        if function is torch.Tensor.register_hook:
            self.hook = "a hook that the model puts on a tensor"
        # Export sees neither of these.
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            raise NotImplementedError("export would drop an assignment to .data; write x.data.copy_(value)")
        if function is torch.Tensor.__bool__ and args[0] is self._false:
            return False
        if torch.is_inference_mode_enabled() and getattr(function, "__name__", "") != "__get__":
            # Export marks the regions of `no_grad`, but not those of `inference_mode`.
            args, kwargs = pytree.tree_map_only(torch.Tensor, _without_history, (args, kwargs))
        result = function(*args, **(kwargs or {}))
        self._follow_layer_drop(function, args, result)
        return result

    def _follow_layer_drop(self, function: Any, args: Any, result: Any) -> None:
        """Export cannot answer `if torch.rand(()) < 0`, and many models train with such a LayerDrop of 0."""
        is_less = function in (torch.Tensor.__lt__, torch.Tensor.lt) and len(args) == 2 and args[0] is self._uniform
        is_false = is_less and type(args[1]) in (int, float) and args[1] <= 0
        self._uniform = result if function is torch.rand else None
        self._false = result if is_false else None
