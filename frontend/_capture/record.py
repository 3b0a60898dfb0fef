"""What is kept of each trace, so that the debugging tools can look at it later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.frames import user_location
from gradkiln._core.modes import modes
from gradkiln.runtime.storage import Storage

if TYPE_CHECKING:
    from gradkiln._capture.capture import Capture


class Record:
    """A trace's graph and its native code. It refers to none of the call's tensors or objects."""

    def __init__(self, capture: Capture, native: Callable[[Sequence[int]], list[Storage]]) -> None:
        trace = capture.trace
        self.graph, self.visible, self.native = capture.graph, trace.visible, native
        self._is_watchable = not trace.on_device
        self.called_at = user_location()
        roots = (shadow.window.root()[0] for shadow in trace.shadows.values())
        self.written_at = {root.initial: tuple(filter(None, root.written_at)) for root in roots if root.final}

    def run(self, addresses: Sequence[int]) -> Any:
        """Run the program."""
        return modes.nans.run(self, addresses) if modes.nans and self._is_watchable else self.native(addresses)
