"""What a user may ask of the back end, and how it tells of what it leaves to PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradkiln.ir.graph import Location

# They tune Inductor, and cannot change a result.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Dynamo compiles a function again when its sizes begin to vary, which is no news.
_reported: set[tuple[str, Location | None]] = set()


class Options(NamedTuple):
    """The `options` of `torch.compile`."""

    freeze: bool = False
    strict: bool = False


def checked_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    """Return the options, or raise for any that is unknown."""
    if mode is not None and mode not in _MODES:
        raise RuntimeError(f"gradkiln does not know the mode {mode!r}; it accepts, and ignores, {', '.join(_MODES)}")
    for name, value in (options or {}).items():
        if name not in Options._fields:
            raise RuntimeError(f"gradkiln has no option {name!r}; its options are {' and '.join(Options._fields)}")
        if type(value) is not bool:
            raise RuntimeError(f"gradkiln's option {name!r} is True or False, but got {value!r}")
    return Options(**options or {})


def report_lacking(lacking: Mapping[str, Location | None], options: Options) -> None:
    """Warn of what PyTorch is to run, each with a line that uses it. With `strict`, raise instead."""
    news = [item for item in lacking.items() if options.strict or item not in _reported]
    if not news:
        return
    listed = ", ".join(f"{what} (at {where})" if where else what for what, where in news)
    if options.strict:
        raise NotImplementedError(f"gradkiln cannot compile {listed}. Without the option 'strict', PyTorch runs that")
    _reported.update(news)
    # The stack has only Dynamo's frames.
    file, line = next((where[:2] for _, where in news if where and where.file), ("<torch.compile>", 0))
    message = f"gradkiln cannot compile {listed}, so PyTorch runs that between compiled parts"
    warnings.warn_explicit(message, UserWarning, file, line)


def forget_reports() -> None:
    """Warn again of what has been warned of."""
    _reported.clear()
