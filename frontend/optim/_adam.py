"""Adam, with weight decay in the gradient or decoupled from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gradkiln._core.settings import Settings, ensure_state
from gradkiln._tensor import Tensor
from gradkiln.optim._optimizer import Optimizer, check_settings, decayed, zero_state


class Adam(Optimizer):
    """The Adam optimizer. `foreach` and `fused` are hints, and are ignored."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        numbers: dict[str, Any] = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        check_settings(capturable=capturable, differentiable=differentiable, **numbers)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"invalid betas: {betas}")
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        hints = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**numbers, "betas": tuple(betas), **flags, **hints})

    def _apply_rule(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        moments = ["exp_avg", "exp_avg_sq"]
        if group["amsgrad"]:
            moments.append("max_exp_avg_sq")
        state = ensure_state(self.state, param, lambda: zero_state(param, moments))
        lr = group["lr"]
        beta1, beta2 = group["betas"]
        if not group["decoupled_weight_decay"]:
            grad = decayed(param, grad, group)
        elif group["weight_decay"]:
            param.mul_(1 - lr * group["weight_decay"])
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        denominator = square.sqrt() * (1 - beta2**step).rsqrt() + group["eps"]
        param.addcdiv_(mean, denominator, value=-lr / (1 - beta1**step))


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state. The decay stays decoupled, even if `Adam` saved it."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
