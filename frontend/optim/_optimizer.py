"""The base class of optimizers."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from gradkiln._core.grad_mode import enable_grad, no_grad
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import kind_of, refuse_pytorch
from gradkiln._core.pytree import tree_map
from gradkiln._core.settings import Settings
from gradkiln._ops.creation import adopt, tensor, zeros_like
from gradkiln._ops.history import clear_grads
from gradkiln._tensor import Tensor


def check_settings(*, capturable: bool = False, differentiable: bool = False, **numbers: Any) -> None:
    """Refuse negative numbers, and the options that are not implemented."""
    for name, wanted in (("capturable", capturable), ("differentiable", differentiable)):
        if wanted:
            raise NotImplementedError(f"the optimizer option {name}=True is not supported")
    for name, number in numbers.items():
        if not isinstance(number, Tensor) and not number >= 0:
            raise ValueError(f"invalid {name}: {number}")


def zero_state(param: Tensor, moments: Iterable[str]) -> dict[str, Tensor]:
    """Return a count of steps, and zeros like the parameter for each moment."""
    return {"step": tensor(0.0, device=param.device), **{moment: zeros_like(param) for moment in moments}}


def decayed(param: Tensor, grad: Tensor, group: Settings) -> Tensor:
    """Return the gradient with the group's weight decay added."""
    return grad.add(param, alpha=group["weight_decay"]) if group["weight_decay"] else grad


def all_params(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of every group."""
    return [param for group in optimizer.param_groups for param in group["params"]]


class Optimizer:
    """Holds groups of parameters with their settings in `param_groups`, and each parameter's state in `state`."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        refuse_pytorch(params, "params")
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of Tensors or dicts, not a Tensor")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(Settings)
        self.param_groups: list[Settings] = []
        groups = list(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, or pairs of a name and a parameter, with settings that override the defaults."""
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("optimizer parameters need an order that does not change between runs; use a list")
        params = [params] if isinstance(params, Tensor) else list(params)
        names = {}
        if params and all(isinstance(param, tuple) for param in params):
            names["param_names"] = [name for name, _ in params]
            params = [param for _, param in params]
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"an optimizer can only optimize Tensors, but got {kind_of(param)}")
            if not param.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor")
        if not set(params).isdisjoint(all_params(self)):
            raise ValueError("some parameters appear in more than one parameter group")
        # An optimizer that wraps another shares its groups.
        group = param_group if isinstance(param_group, Settings) else Settings()
        group.update(self.defaults | dict(param_group) | names, params=params)
        self.param_groups.append(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or else fill the existing ones with zeros.

        The two differ: `step` skips a parameter whose gradient is None, but applies momentum and weight decay to one
        whose gradient is zero.
        """
        clear_grads(all_params(self), set_to_none)

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. A `closure` is called first, and its loss returned."""
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        with modes.locator.updating(param) if modes.locator else nullcontext():
                            self._apply_rule(param, -param.grad if group["maximize"] else param.grad, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, with parameters by number. Tensors are shared, not copied."""
        numbers = {param: number for number, param in enumerate(all_params(self))}
        return {
            "state": {numbers[param]: dict(state) for param, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of what `state_dict` returned, here or in PyTorch."""
        saved = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, but this optimizer's have {sizes[1]}")
        params = dict(zip((number for group in saved for number in group["params"]), all_params(self), strict=True))
        state: defaultdict[Tensor, Any] = defaultdict(Settings)
        for number, entries in state_dict["state"].items():
            param = params[number]
            # Older versions of PyTorch write None for a momentum that does not exist yet.
            present = {key: value for key, value in entries.items() if key != "momentum_buffer" or value is not None}
            state[param].update({key: self._restored_entry(param, key, adopt(value)) for key, value in present.items()})
        groups = [
            Settings(self.defaults | copy.deepcopy(tree_map(adopt, new)), params=old["params"])
            for old, new in zip(self.param_groups, saved, strict=True)
        ]
        self.__setstate__({"state": state, "param_groups": groups})

    def _restored_entry(self, param: Tensor, key: str, value: Any) -> Any:
        """Return a copy of one entry of a parameter's saved state."""
        if isinstance(value, Tensor):
            follows = value.dtype.is_floating_point and key != "step"
            return value.detach().to(param.device, param.dtype if follows else value.dtype, copy=True)
        # Older versions of PyTorch count steps in a number. A subclass with its own `step` may still do so.
        if key == "step" and type(self)._apply_rule is not Optimizer._apply_rule:
            return tensor(float(value), device=param.device)
        return copy.deepcopy(value)
