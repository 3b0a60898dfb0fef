"""Adam, with weight decay in the gradient or decoupled from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradkiln._core.settings import Settings, ensure_state
from gradkiln._ops.creation import tensor, zeros_like
from gradkiln._tensor import Tensor
from gradkiln.optim._optimizer import Optimizer, check_settings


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
        super().__init__(params, {**numbers, "betas": tuple(betas), **flags})

    def _update(self, param: Tensor, grad: Tensor, group: Settings) -> None:
        moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        state = ensure_state(
            self.state, param, lambda: {"step": tensor(0.0), **{m: zeros_like(param) for m in moments}}
        )
        lr, beta1, beta2 = group.live("lr"), group.live("betas", 0), group.live("betas", 1)
        if group.is_on("weight_decay"):
            if group["decoupled_weight_decay"]:
                param.mul_(1 - lr * group.live("weight_decay"))
            else:
                grad = grad.add(param, alpha=group.live("weight_decay"))
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        denominator = square.sqrt() * (1 - beta2**step).rsqrt() + group.live("eps")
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
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)
