"""Optimizers that divide each gradient by the size of the earlier ones: RMSprop, Adagrad and Adadelta."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradkiln._core.settings import Settings, ensure_state
from gradkiln._ops.creation import full_like, tensor
from gradkiln._tensor import Tensor
from gradkiln.optim._optimizer import Optimizer, all_params, check_settings, decayed, zero_state


class RMSprop(Optimizer):
    """Divides by the root of a moving mean square, or variance if `centered`. `foreach` is a hint, and is ignored."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        check_settings(capturable=capturable, differentiable=differentiable, **numbers)
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, {**numbers, "centered": centered, "maximize": maximize, **hints})

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        moments = ["square_avg"]
        if group["momentum"]:
            moments.append("momentum_buffer")
        if group["centered"]:
            moments.append("grad_avg")
        state = ensure_state(self.state, param, lambda: zero_state(param, moments))
        state["step"].add_(1)
        grad = decayed(param, grad, group)
        alpha = group["alpha"]
        square = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if group["centered"]:
            mean = state["grad_avg"].lerp_(grad, 1 - alpha)
            square = square - mean * mean
        direction = grad / (square.sqrt() + group["eps"])
        if group["momentum"]:
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        param.add_(direction, alpha=-group["lr"])


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squares so far. `foreach` and `fused` are hints, and are ignored."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        numbers: dict[str, Any] = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        numbers["initial_accumulator_value"] = initial_accumulator_value
        check_settings(differentiable=differentiable, **numbers)
        hints = {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**numbers, "maximize": maximize, **hints})
        # As in PyTorch, the sums exist before the first step.
        for param in all_params(self):
            self._state_of(param)

    def _state_of(self, param: Tensor) -> Any:
        start = self.defaults["initial_accumulator_value"]
        return ensure_state(
            self.state, param, lambda: {"step": tensor(0.0, device=param.device), "sum": full_like(param, start)}
        )

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        state = self._state_of(param)
        grad = decayed(param, grad, group)
        earlier_steps = state["step"].add_(1).double() - 1
        denominator = state["sum"].addcmul_(grad, grad).sqrt() + group["eps"]
        param.addcdiv_(grad, denominator, value=-group["lr"] / (1 + earlier_steps * group["lr_decay"]))


class Adadelta(Optimizer):
    """Scales by the size of recent updates over that of recent gradients. `foreach` is a hint, and is ignored."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers: dict[str, Any] = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        check_settings(capturable=capturable, differentiable=differentiable, **numbers)
        if rho > 1:
            raise ValueError(f"invalid rho: {rho}")
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, {**numbers, "maximize": maximize, **hints})

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        state = ensure_state(self.state, param, lambda: zero_state(param, ["square_avg", "acc_delta"]))
        state["step"].add_(1)
        grad = decayed(param, grad, group)
        rho, eps = group["rho"], group["eps"]
        square = state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
        delta = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
        state["acc_delta"].mul_(rho).addcmul_(delta, delta, value=1 - rho)
        param.add_(delta, alpha=-group["lr"])
