"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradkiln._core.settings import Settings, ensure_state
from gradkiln._ops.creation import tensor, zeros_like
from gradkiln._tensor import Tensor
from gradkiln.optim._optimizer import Optimizer, check_settings, decayed


def _new_state(param: Tensor, damped: bool) -> dict[str, Tensor]:
    state = {"momentum_buffer": zeros_like(param)}
    if damped:
        # The first step is not damped. A flag in the state lets one program serve that step and the later ones.
        state["started"] = tensor(False, device=param.device)
    return state


class SGD(Optimizer):
    """Gradient descent, with optional momentum. `foreach` and `fused` are hints, and are ignored."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        numbers: dict[str, Any] = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        check_settings(differentiable=differentiable, **numbers)
        if nesterov and (not momentum or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        flags = {"nesterov": nesterov, "maximize": maximize}
        hints = {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**numbers, "dampening": dampening, **flags, **hints})

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        grad = decayed(param, grad, group)
        if group["momentum"]:
            damped = bool(group["dampening"])
            state = ensure_state(self.state, param, lambda: _new_state(param, damped))
            share = grad * (1 - group["dampening"]) if damped else grad
            if "started" in state:
                share = share.where(state["started"], grad)
                state["started"].fill_(True)
            buffer = state["momentum_buffer"].mul_(group["momentum"]).add_(share)
            grad = grad.add(buffer, alpha=group["momentum"]) if group["nesterov"] else buffer
        param.add_(grad, alpha=-group["lr"])
