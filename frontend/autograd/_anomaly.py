"""PyTorch's names for `debug.find_nans`."""

from __future__ import annotations

import contextlib
import importlib

from gradkiln._core.modes import modes


class set_detect_anomaly:
    """Switch the search for NaNs on or off at once, in this thread. As a context manager it restores the mode."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        if modes.trace is not None:
            modes.trace.refuse("the search for NaNs cannot be switched inside a compiled function; do that outside")
        self._outer = modes.nans, modes.locator
        if not (mode and check_nan):
            modes.nans = modes.locator = None
        elif modes.nans is None:
            watch = importlib.import_module("gradkiln.debug._nans").Watch()
            modes.nans, modes.locator = watch, watch.locator

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        modes.nans, modes.locator = self._outer


class detect_anomaly(contextlib.ContextDecorator):
    """Raise `FloatingPointError` for the first op that puts a NaN in a tensor, in the forward or the backward pass."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        self._entered: list[set_detect_anomaly] = []

    def __enter__(self) -> None:
        self._entered.append(set_detect_anomaly(True, self._check_nan))

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__()
