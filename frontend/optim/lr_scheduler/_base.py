"""The base class of schedulers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from gradkiln._core.pytorch import kind_of
from gradkiln._tensor import Tensor
from gradkiln.optim._optimizer import Optimizer


def check_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the argument, or refuse what is not an optimizer."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs an Optimizer, but got {kind_of(optimizer)}")
    return optimizer


def per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """Return one value for each group, from one for all or a sequence of them."""
    count = len(check_optimizer(optimizer).param_groups)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values, but the optimizer has {count} groups")
    return list(value)


class LRScheduler:
    """Sets each group's rate to what `get_lr` returns, once at the start and again at each `step`."""

    # The attributes that `step` changes. A compiled step takes them as inputs, so that it is not traced again.
    _gradkiln_counters: ClassVar[frozenset[str]] = frozenset({"last_epoch", "_step_count"})

    # The attributes, private ones too, have PyTorch's names: they are the keys of a saved state.
    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = check_optimizer(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", float(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(f"group {number} has no 'initial_lr' to resume from; load the optimizer's state first")
        self.base_lrs = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count = 0
        self._is_initial = False
        self._get_lr_called_within_step = False
        self._last_lr = self._rates()
        self._start()

    def _start(self) -> None:
        """Take the step that sets the first rates."""
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = float(rate)
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        """Return the rate of each group for `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def _get_closed_form_lr(self) -> list[float]:
        """Return the rates for `last_epoch` from `base_lrs`, where `get_lr` would build on the present ones."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """Return the rates that the last `step` set."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move on by one epoch, or jump to `epoch`."""
        self._step_count += 1
        self._move(epoch)

    def _move(self, epoch: int | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        try:
            self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())
        finally:
            self._get_lr_called_within_step = False

    def state_dict(self) -> dict[str, Any]:
        """Return what is needed to resume, without the optimizer."""
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from what `state_dict` returned. The present rates are part of the optimizer's state."""
        vars(self).update(state_dict)
