"""Schedules that multiply the rate by a factor. Most build on the present rate, so that several can act at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, TypeAlias

from gradkiln._core.settings import repeatable
from gradkiln.optim._optimizer import Optimizer
from gradkiln.optim.lr_scheduler._base import LRScheduler, per_group

_Functions: TypeAlias = Callable[[int], float] | Sequence[Callable[[int], float]]


class _FunctionLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: _Functions, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * function(self.last_epoch) for rate, function in zip(rates, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Return what is needed to resume. Of a callable object that is its attributes, and of a function nothing."""
        saved = [None if isinstance(function, FunctionType) else dict(vars(function)) for function in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from what `state_dict` returned, with the functions that this scheduler was given."""
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes is not None:
                vars(function).update(attributes)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class LambdaLR(_FunctionLR):
    """Sets the rate to the initial one times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        """Return the initial rates, each times its function."""
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_FunctionLR):
    """Multiplies the rate by `lr_lambda(epoch)` at each epoch."""

    def get_lr(self) -> list[float]:
        """Return the present rates, each times its function."""
        return self._rates() if self._is_initial else self._scaled(self._rates())


class _FactorLR(LRScheduler):
    def _total(self, epoch: int) -> float:
        """Return the rate at `epoch` over the initial one."""
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """Return the rate at `epoch` over the one before it."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        """Return the present rates times this epoch's factor."""
        return [rate * self._change(self.last_epoch) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [rate * self._total(self.last_epoch) for rate in self.base_lrs]


class StepLR(_FactorLR):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size = step_size
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch and not epoch % self.step_size else 1


def _count_at(epoch: int, milestones: Iterable[tuple[int, int]]) -> int:
    return sum(count for milestone, count in milestones if milestone == epoch)


class MultiStepLR(_FactorLR):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = Counter(milestones)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** int(repeatable(_count_at, epoch, tuple(self.milestones.items())))


class ExponentialLR(_FactorLR):
    """Multiplies the rate by `gamma` at each epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma


class ConstantLR(_FactorLR):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be from 0 to 1, but is {factor}")
        self.factor = factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1

    def _change(self, epoch: int) -> float:
        if not epoch:
            return self.factor
        return 1 / self.factor if epoch == self.total_iters else 1


class LinearLR(_FactorLR):
    """Scales the rate by a factor that goes straight from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < start_factor <= 1:
            raise ValueError(f"start_factor must be above 0 and at most 1, but is {start_factor}")
        if not 0 <= end_factor <= 1:
            raise ValueError(f"end_factor must be from 0 to 1, but is {end_factor}")
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        done = min(epoch, self.total_iters) / self.total_iters
        return self.start_factor * (1 - done) + self.end_factor * done

    def _change(self, epoch: int) -> float:
        if not epoch:
            return self.start_factor
        return 1 if self._is_initial or epoch > self.total_iters else self._total(epoch) / self._total(epoch - 1)


class PolynomialLR(_FactorLR):
    """Scales the rate by the share of `total_iters` that is left, raised to `power`."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters = total_iters
        self.power = power
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: int) -> float:
        return 1 - min(epoch, self.total_iters) / self.total_iters

    def _total(self, epoch: int) -> float:
        return float(self._left(epoch) ** self.power)

    def _change(self, epoch: int) -> float:
        if self._is_initial or epoch > self.total_iters:
            return 1
        return float((self._left(epoch) / self._left(epoch - 1)) ** self.power)
