"""Switches the search for NaNs: in gradients under PyTorch's names, and in every tensor for `debug.find_nans`."""

from __future__ import annotations

import contextlib

from gradkiln._core.modes import modes


class _Switch:
    """Sets this thread's search at once, and restores the outer one when it is left."""

    def __init__(self, on: bool, *, forward: bool) -> None:
        if modes.trace is not None:
            modes.trace.refuse("the search for NaNs cannot be switched inside a compiled function; do that outside")
        self._outer = modes.nans, modes.locator
        if not on:
            modes.nans = modes.locator = None
        elif modes.nans is None or (forward and not modes.nans.forward):
            # Imported here so that `import gradkiln` loads no pass.
            from gradkiln.autograd._nans import Watch

            watch = Watch(forward=forward)
            modes.nans, modes.locator = watch, watch.locator

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        modes.nans, modes.locator = self._outer


class NanSearch(contextlib.ContextDecorator):
    """A search for NaNs in gradients, and with `forward` in all other tensors too, for a block or a function."""

    def __init__(self, on: bool, *, forward: bool) -> None:
        self._on, self._forward = on, forward
        self._entered: list[_Switch] = []

    def __enter__(self) -> None:
        self._entered.append(_Switch(self._on, forward=self._forward))

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__()


class set_detect_anomaly(_Switch):
    """Switch `detect_anomaly` on or off at once, in this thread. As a context manager it restores the mode."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        super().__init__(mode and check_nan, forward=False)


class detect_anomaly(NanSearch):
    """Raise when a backward pass gives a NaN, and name the op that made it, which may be a forward one."""

    def __init__(self, check_nan: bool = True) -> None:
        super().__init__(check_nan, forward=False)
