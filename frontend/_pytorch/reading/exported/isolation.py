"""Keeps the runs of a model that importing needs from changing it, or anything else that the user can see."""

from __future__ import annotations

import collections
import contextlib
import io
import logging
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


class Generators:
    """The states of Python's and NumPy's generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def rewind(self) -> bool:
        """Go back to those states, and return whether anything was drawn."""
        has_drawn = random.getstate() != self._python or not all(
            map(np.array_equal, np.random.get_state(), self._numpy)
        )
        if has_drawn:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        return has_drawn


def _rebuilt(value: Any, copy: Callable[[Any], Any]) -> Any:
    if type(value) in (dict, collections.OrderedDict):
        return type(value)((key, _rebuilt(item, copy)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, copy) for item in value)
    return copy(value) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def restored(module: Any, copy: Callable[[Any], Any] = lambda source: source) -> Iterator[None]:
    """Give a module new containers, with a `copy` of each tensor, and afterwards undo all that it has assigned."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, before in saved:
            attributes.update(_rebuilt(before, copy))
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def numbers_of(module: Any) -> dict[str, str]:
    """Return the text of each attribute of a model that is a number, by its path."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float)
    }


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the warnings and the logs of a run that the user has not asked for."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
