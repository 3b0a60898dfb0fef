"""The warnings that compiling gives."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradkiln._core.frames import Origin, frame_origin

if TYPE_CHECKING:
    from gradkiln._capture.guarding.watching.state import Doubt


class RetraceWarning(UserWarning):
    """A compiled function keeps being traced and compiled anew."""


class UncheckedWarning(UserWarning):
    """A compiled function depends on something that its later calls cannot check, and so may give stale results."""


def warn_of_retracing(name: str, reason: str) -> None:
    """Warn at the line that has called the function."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = list(itertools.takewhile(lambda frame: frame_origin(frame) is Origin.GRADKILN, frames))
    advice = (
        "Keep a value that changes in a tensor or pass it as an argument, and do not loop over a size that changes or "
        "use it as a key; gradkiln.debug.explain has the lines"
    )
    message = f"{name} keeps being compiled anew, because {reason}. {advice}."
    warnings.warn(message, RetraceWarning, stacklevel=len(ours) + 1)


def warn_of(doubts: Iterable[Doubt], given: set[Doubt]) -> None:
    """Warn, at the user's line, of each doubt that is not yet among those `given`."""
    for doubt in doubts:
        # One call of a library may give rise to many.
        if doubt not in given and (doubt.is_direct or all(doubt.line != other.line for other in tuple(given))):
            file, line = doubt.line[:2] if doubt.line else ("<compiled call>", 0)
            advice = "Later calls will use what the trace saw; do that outside, and pass the result"
            warnings.warn_explicit(f"{doubt.line}: {doubt.problem}. {advice}", UncheckedWarning, file, line)
            given.add(doubt)
