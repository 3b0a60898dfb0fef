"""Schedules in which the rate can rise as well as fall: cosine waves, and the one-cycle policy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from gradkiln.optim._optimizer import Optimizer
from gradkiln.optim.lr_scheduler._base import LRScheduler, check_optimizer, per_group


def _cosine(done: float) -> float:
    """Return a share that falls from 1 to 0 as `done` goes from 0 to 1."""
    return (1 + math.cos(math.pi * done)) / 2


def _check_count(name: str, value: object) -> int:
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"{name} must be a positive integer, but is {value!r}")
    return value


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` epochs, and then follows the wave on."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = T_max
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the present rates, moved one epoch along the wave."""
        if self._is_initial:
            return self._rates()
        epoch, floor = self.last_epoch, self.eta_min
        now, before = _cosine(epoch / self.T_max), _cosine((epoch - 1) / self.T_max)
        if (epoch - 1) % (2 * self.T_max) == self.T_max:
            # No factor leads up from the bottom of the wave.
            return [rate + (base - floor) * now for rate, base in zip(self._rates(), self.base_lrs, strict=True)]
        return [floor + (rate - floor) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        share = _cosine(self.last_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * share for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rate to `eta_min` along a cosine in `T_0` epochs, and starts again, `T_mult` times slower."""

    _gradkiln_counters = LRScheduler._gradkiln_counters | {"T_cur", "T_i"}

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not isinstance(eta_min, int | float):
            raise ValueError(f"eta_min must be a number, but is {eta_min!r}")
        self.T_0 = self.T_i = _check_count("T_0", T_0)
        self.T_mult = _check_count("T_mult", T_mult)
        self.eta_min = eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the rates at `T_cur` epochs into a period of `T_i`."""
        return [self.eta_min + (base - self.eta_min) * _cosine(self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Move on by one epoch, or jump to `epoch`, which may be a fraction."""
        if epoch is None and self.last_epoch >= 0:
            self.T_cur += 1
            if self.T_cur >= self.T_i:
                self.T_cur %= self.T_i
                self.T_i *= self.T_mult
            self._move(None)
            return
        epoch = epoch or 0
        if epoch < 0:
            raise ValueError(f"epoch must not be negative, but is {epoch}")
        self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        self.T_i = self.T_0
        while self.T_cur >= self.T_i:
            self.T_cur -= self.T_i
            self.T_i *= self.T_mult
        self._move(math.floor(epoch))


def _phases(total_steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """Return the last step of each phase, and the keys of the groups' settings between which it moves."""
    peak = pct_start * total_steps - 1
    corners = [(0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
    if three_phase:
        corners.append((2 * peak, "initial_lr", "max_momentum"))
    corners.append((total_steps - 1, "min_lr", "max_momentum"))
    return [
        {"end_step": step, "start_lr": lr, "end_lr": next_lr, "start_momentum": momentum, "end_momentum": next_momentum}
        for (_, lr, momentum), (step, next_lr, next_momentum) in itertools.pairwise(corners)
    ]


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it far below its start, while momentum does the opposite.

    Step it after each batch. For Adam, the momentum is the first of `betas`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.optimizer = check_optimizer(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            total_steps = _check_count("epochs", epochs) * _check_count("steps_per_epoch", steps_per_epoch)
        if not isinstance(pct_start, float) or not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be a float from 0 to 1, but is {pct_start!r}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', but is {anneal_strategy!r}")
        self.total_steps = _check_count("total_steps", total_steps)
        self._schedule_phases = _phases(total_steps, pct_start, three_phase)
        self._anneal_func_type = anneal_strategy
        self.cycle_momentum = cycle_momentum
        settings = {"max_lr": per_group(optimizer, "max_lr", max_lr)}
        settings["initial_lr"] = [rate / div_factor for rate in settings["max_lr"]]
        settings["min_lr"] = [rate / final_div_factor for rate in settings["initial_lr"]]
        if cycle_momentum:
            self.use_beta1 = "betas" in optimizer.defaults
            if not self.use_beta1 and "momentum" not in optimizer.defaults:
                raise ValueError(f"{type(optimizer).__name__} has no momentum or betas; pass cycle_momentum=False")
            settings["max_momentum"] = per_group(optimizer, "max_momentum", max_momentum)
            settings["base_momentum"] = per_group(optimizer, "base_momentum", base_momentum)
        if last_epoch == -1:
            for number, group in enumerate(optimizer.param_groups):
                group.update({key: values[number] for key, values in settings.items()})
        super().__init__(optimizer, last_epoch)

    def _annealed(self, group: dict[str, Any], what: str) -> float:
        start, phase = 0, self._schedule_phases[0]
        for later in self._schedule_phases[1:]:
            if self.last_epoch > phase["end_step"]:
                start, phase = phase["end_step"], later
        done = (self.last_epoch - start) / (phase["end_step"] - start)
        first, last = group[phase[f"start_{what}"]], group[phase[f"end_{what}"]]
        return float(last + (first - last) * (_cosine(done) if self._anneal_func_type == "cos" else 1 - done))

    def get_lr(self) -> list[float]:
        """Set this step's momentum, and return its rates."""
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR was stepped {self.last_epoch} times, but total_steps is {self.total_steps}")
        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                momentum = self._annealed(group, "momentum")
                if self.use_beta1:
                    group["betas"] = momentum, *group["betas"][1:]
                else:
                    group["momentum"] = momentum
        return [self._annealed(group, "lr") for group in self.optimizer.param_groups]
